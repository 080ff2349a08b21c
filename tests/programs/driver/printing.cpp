// A kernel's printf and assert reach this program's own streams, in order with its waits.
#include <sys/mman.h>

#include "printing.ptx.h"
#include "support.h"

// Diverts a standard stream into a file, after the driver has started.
struct Diverted {
    int stream, original, file = memfd_create("output", 0);

    explicit Diverted(int descriptor) : stream(descriptor), original(dup(descriptor)) {
        fflush(nullptr);
        dup2(file, stream);
    }

    // Puts the stream back, and returns what was written.
    char *end() {
        fflush(nullptr);
        dup2(original, stream);
        size_t size = lseek(file, 0, SEEK_END);
        char *text = (char *)calloc(size + 1, 1);
        EXPECT_EQ(pread(file, text, size, 0), size);
        return text;
    }
};

static void launch(const char *name, int number, CUstream stream = nullptr, int grid = 1,
                   int block = 1) {
    static CUmodule kernels = load(printing_ptx);
    void *arguments[] = {&number};
    CHECK(cuLaunchKernel(function_in(kernels, name), grid, 1, 1, block, 1, 1, 0, stream, arguments,
                         nullptr));
}

static void expect_text(const char *seen, const char *expected) {
    if (strcmp(seen, expected) != 0) FAIL("the output is\n%s\nand not\n%s", seen, expected);
}

CASE(output_comes_between_the_hosts_lines_at_each_kind_of_wait) {
    start();
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUevent event = new_event();
    CUdeviceptr word = new_word(0);
    Diverted out(STDOUT_FILENO);
    for (int way = 1; way <= 5; way++) {
        printf("host %d\n", way);
        launch("say", way, stream);
        CHECK(cuEventRecord(event, stream));
        if (way == 1) CHECK(cuCtxSynchronize());
        if (way == 2) CHECK(cuStreamSynchronize(stream));
        if (way == 3) CHECK(cuEventSynchronize(event));
        if (way == 4) value_at(word);
        if (way == 5) CHECK(cuDevicePrimaryCtxRelease(device));
    }
    printf("end\n");
    expect_text(out.end(), "host 1\nkernel 1\nhost 2\nkernel 2\nhost 3\nkernel 3\n"
                           "host 4\nkernel 4\nhost 5\nkernel 5\nend\n");
}

CASE(output_comes_before_a_later_callback) {
    start();
    Diverted out(STDOUT_FILENO);
    launch("formats", 42);
    CHECK(cuStreamAddCallback(
        nullptr, [](CUstream, CUresult, void *) { puts("callback"); }, nullptr, 0));
    CHECK(cuCtxSynchronize());
    expect_text(out.end(), "   42|s  |c|2.50|123456789abc|%\ncallback\n");
}

CASE(much_output_arrives_whole) {
    const int blocks = 100, lines = blocks * 128;
    start();
    CHECK(cuCtxSetLimit(CU_LIMIT_PRINTF_FIFO_SIZE, 32 * MiB));
    Diverted out(STDOUT_FILENO);
    launch("chorus", 0, nullptr, blocks, 128);
    CHECK(cuCtxSynchronize());
    char *text = out.end();
    Bytes seen(lines);
    EXPECT_EQ(strlen(text), 7 * lines);
    for (int line = 0; line < lines; line++) {
        int number = atoi(text + 7 * line);
        EXPECT(number < lines && seen.data[number]++ == 0);
    }
}

CASE(a_failed_assertion_is_told_on_standard_error_and_is_sticky) {
    start();
    CUdeviceptr memory;
    Diverted out(STDOUT_FILENO), errors(STDERR_FILENO);
    launch("insist", 3, nullptr, 1, 8);
    CUresult result = cuCtxSynchronize();
    char *complaint = errors.end();
    expect_text(out.end(), "before\n");
    EXPECT_ERROR(CUDA_ERROR_ASSERT, result);
    for (auto part : {"printing.cu:", "insist", "block: [0,0,0], thread: [3,0,0]",
                      "Assertion `threadIdx.x != number` failed"})
        if (!strstr(complaint, part)) FAIL("there is no \"%s\" in: %s", part, complaint);
    EXPECT_ERROR(CUDA_ERROR_ASSERT, cuMemAlloc(&memory, 4));
}
