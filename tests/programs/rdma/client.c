/* Clients whose link a test disturbs. Each case is run alone. It prints "ready" once it is at work,
 * and goes on until a call fails or a file named "stop" appears. Wrong bytes are a failure. */
#include <cuda.h>

#include "check.h"

#define SIZE ((size_t)3 << 20)
#define WORDS (SIZE / sizeof(unsigned))
/* What the test takes for a call that failed. */
#define LOST 3

#define UNLESS_LOST(call)                                                                          \
    do {                                                                                           \
        if ((call) != CUDA_SUCCESS) _exit(LOST);                                                   \
    } while (0)

static CUdeviceptr device;
static unsigned *source, *destination;

static void start(void) {
    CUcontext context;
    UNLESS_LOST(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemAlloc(&device, SIZE));
}

static void pin(void) {
    UNLESS_LOST(cuMemAllocHost((void **)&source, SIZE));
    UNLESS_LOST(cuMemAllocHost((void **)&destination, SIZE));
}

static void repeat(void (*work)(unsigned)) {
    unsigned round = 1;
    work(round);
    puts("ready");
    fflush(stdout);
    while (access("stop", F_OK) != 0) work(++round);
    work(++round);
}

static void copy_there_and_back(unsigned round) {
    for (unsigned i = 0; i < WORDS; i++) source[i] = i * 2654435761u + round;
    UNLESS_LOST(cuMemcpyHtoD(device, source, SIZE));
    UNLESS_LOST(cuMemcpyDtoH(destination, device, SIZE));
    EXPECT_BYTES(destination, source, SIZE);
}

/* Many times more small commands than a link has credits for, and only then a wait. */
static void flood(unsigned round) {
    enum { COMMANDS = 1000 };
    unsigned words[COMMANDS];
    for (unsigned i = 0; i < COMMANDS; i++)
        UNLESS_LOST(cuMemsetD32Async(device + i * sizeof i, round + i, 1, NULL));
    UNLESS_LOST(cuMemcpyDtoH(words, device, sizeof words));
    for (unsigned i = 0; i < COMMANDS; i++) EXPECT_EQ(words[i], round + i);
}

static void idle(unsigned round) {
    if (round > 1) usleep(200000);
}

CASE(copies_once) {
    start();
    pin();
    copy_there_and_back(1);
}

CASE(copies) {
    start();
    pin();
    repeat(copy_there_and_back);
}

CASE(floods) {
    start();
    repeat(flood);
}

CASE(idles) {
    start();
    repeat(idle);
    flood(1);
}

CASE(outlives_a_refused_allocation) {
    void *large;
    start();
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, cuMemAllocHost(&large, (size_t)256 << 20));
    pin();
    copy_there_and_back(1);
}
