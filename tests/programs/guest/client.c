/* Clients for the tests of a guest's life. Each case is run alone. Those that print "ready" then
 * expect something to be done to their VM. */
#include <cuda.h>
#include <poll.h>

#include "check.h"
#include "count.ptx.h"

#define SIZE ((size_t)3 << 20)

static CUfunction count;
static volatile unsigned *counter;

static void start(void) {
    CUcontext context;
    CUmodule module;
    void *pinned;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, count_ptx));
    CHECK(cuModuleGetFunction(&count, module, "count"));
    CHECK(cuMemHostAlloc(&pinned, sizeof *counter, CU_MEMHOSTALLOC_DEVICEMAP));
    counter = pinned;
    *counter = 0;
}

static void launch(void) {
    void *arguments[] = {&counter};
    CHECK(cuLaunchKernel(count, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL));
}

static void say_ready(void) {
    puts("ready");
    fflush(stdout);
}

/* Sends a pattern from pinned memory to the device, and fetches it after `meanwhile`. */
static void round_trip(void (*meanwhile)(void)) {
    unsigned *pinned, *pageable = malloc(SIZE);
    CUdeviceptr device;
    start();
    CHECK(cuMemAllocHost((void **)&pinned, SIZE));
    CHECK(cuMemAlloc(&device, SIZE));
    for (unsigned i = 0; i < SIZE / sizeof i; i++) pinned[i] = i * 2654435761u;
    CHECK(cuMemcpyHtoD(device, pinned, SIZE));
    meanwhile();
    CHECK(cuMemcpyDtoH(pageable, device, SIZE));
    EXPECT_BYTES(pageable, pinned, SIZE);
}

static void launch_once(void) {
    launch();
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(*counter, 1);
}

static void launch_until_input_ends(void) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    unsigned launches = 0;
    say_ready();
    for (; poll(&input, 1, 0) == 0; launches++) launch();
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(*counter, launches);
}

CASE(works) { round_trip(launch_once); }

CASE(loses_nothing) { round_trip(launch_until_input_ends); }

CASE(waits_until_it_fails) {
    start();
    CHECK(cuStreamWaitValue32(NULL, (CUdeviceptr)counter, 1, CU_STREAM_WAIT_VALUE_EQ));
    say_ready();
    EXPECT(cuCtxSynchronize() != CUDA_SUCCESS);
}

CASE(idles) {
    start();
    say_ready();
    pause();
}

CASE(launches_ten_thousand) {
    start();
    for (int i = 0; i < 10000; i++) launch();
    CHECK(cuCtxSynchronize());
    EXPECT_EQ(*counter, 10000);
}

/* After rests of every length, so that the worker is polling, napping or asleep. */
CASE(a_lone_launch_needs_no_further_call) {
    unsigned launches = 0;
    start();
    for (useconds_t rest = 1; rest < 1000000; rest *= 3) {
        usleep(rest);
        launch();
        launches++;
        while (*counter != launches) usleep(100);
    }
}
