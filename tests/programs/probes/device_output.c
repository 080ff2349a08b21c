/* A worker can pass on what kernels print only if the driver writes it through C's streams, where
 * the worker can put streams of its own. */
#define _GNU_SOURCE
#include "probe.h"
#include "probes.ptx.h"

/* What the driver writes to `*stream` while the kernel runs. */
static char *capture(FILE **stream, const char *kernel, CUresult expected) {
    FILE *original = *stream;
    char *text = NULL;
    size_t length;
    CUresult result;
    *stream = open_memstream(&text, &length);
    start_cuda();
    result = run_kernel(probes_ptx, kernel, 1, 1, 0);
    fflush(*stream);
    *stream = original;
    EXPECT_ERROR(expected, result);
    return text;
}

CASE(printf_goes_through_the_stdout_pointer) {
    const char *text = capture(&stdout, "speak", CUDA_SUCCESS);
    EXPECT(strcmp(text, "thread 0 speaks\n") == 0);
}

CASE(assert_goes_through_the_stderr_pointer) {
    const char *text = capture(&stderr, "object", CUDA_ERROR_ASSERT);
    EXPECT(strstr(text, "words != nullptr") != NULL);
}
