// Forks, exits and signals.
#include <sys/time.h>

#include "support.h"

static void expect_work_to_run() {
    CUdeviceptr word = new_word(1);
    append(nullptr, word, 2);
    EXPECT_EQ(value_at(word), 12);
}

// Starts a kernel that never ends, and returns once it is next in its stream.
static CUstream start_endless_kernel() {
    CUstream stream = new_stream();
    CUdeviceptr never = new_word(0);
    volatile uint32_t *started = pinned();
    void *arguments[] = {&never};
    CUfunction wait_for = function_in(module, "wait_for");
    append(stream, address_of(started), 1);
    CHECK(launch_one(wait_for, stream, arguments));
    // A remote device's writes arrive with a query.
    while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY && !*started) usleep(100);
    return stream;
}

CASE(children_forked_before_initialization_each_use_the_device) {
    int version;
    CHECK(cuDriverGetVersion(&version));
    auto work = [] {
        start();
        expect_work_to_run();
    };
    pid_t children[] = {spawn(work), spawn(work), spawn(work)};
    work();
    for (pid_t child : children) EXPECT_EQ(ending_of(child), 0);
}

CASE(a_child_forked_after_initialization_gets_errors_and_harms_nothing) {
    start();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(1), memory;
    uint32_t *locked = pinned();
    static uint32_t registered;
    CHECK(cuMemHostRegister(&registered, 4, 0));
    Gate gate(stream);
    append(stream, word, 2);
    EXPECT_EQ(ending_of(spawn([&] {
                  EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED, cuMemAlloc(&memory, 4));
                  EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED,
                               Affine{word, word, 1, 0, 9}.launch(stream));
                  EXPECT_ERROR(CUDA_ERROR_NOT_INITIALIZED, cuInit(0));
                  registered = 9;
              })),
              0);
    EXPECT_EQ(system("exit 0"), 0);
    EXPECT_EQ(registered, 0);
    gate.open();
    CHECK(cuMemcpyDtoHAsync(locked, word, 4, stream));
    CHECK(cuMemcpyDtoHAsync(&registered, word, 4, stream));
    CHECK(cuStreamSynchronize(stream));
    EXPECT(*locked == 12 && registered == 12);
}

CASE(exit_keeps_its_status_with_work_in_flight) {
    EXPECT_EQ(ending_of(spawn([] {
                  start();
                  CUstream stream = new_stream();
                  CUdeviceptr memory = allocate(MiB);
                  uint8_t *locked = pinned<uint8_t>(MiB);
                  for (int i = 0; i < 200; i++) {
                      CHECK(cuMemcpyDtoHAsync(locked, memory, MiB, stream));
                      append(stream, memory, 1);
                      CHECK(cuLaunchHostFunc(stream, [](void *) {}, nullptr));
                  }
                  exit(42);
              })),
              42);
    EXPECT_EQ(ending_of(spawn([] {
                  start();
                  start_endless_kernel();
                  exit(43);
              })),
              43);
    start();
    expect_work_to_run();
}

CASE(exit_handlers_may_still_use_the_device) {
    EXPECT_EQ(ending_of(spawn([] {
                  start();
                  atexit([] {
                      expect_work_to_run();
                      _exit(42);
                  });
              })),
              42);
}

CASE(a_signal_ends_a_program_that_waits) {
    for (int signal_number : {SIGINT, SIGKILL}) {
        int ready[2];
        char byte = 0;
        EXPECT_EQ(pipe(ready), 0);
        pid_t child = spawn([&] {
            signal(SIGINT, SIG_DFL);
            start();
            CUstream stream = start_endless_kernel();
            EXPECT_EQ(write(ready[1], &byte, 1), 1);
            FAIL("the wait ended with %d", cuStreamSynchronize(stream));
        });
        close(ready[1]);
        EXPECT_EQ(read(ready[0], &byte, 1), 1);
        linger();
        kill(child, signal_number);
        EXPECT_EQ(ending_of(child), -signal_number);
    }
    start();
    expect_work_to_run();
}

CASE(handled_signals_do_not_cut_a_wait_short) {
    static volatile uint32_t *flag;
    static volatile sig_atomic_t ticks;
    start();
    REQUIRE_LIVE_HOST_MEMORY();
    CUstream stream = new_stream();
    CUdeviceptr word = new_word(1);
    flag = pinned();
    struct sigaction action = {};
    action.sa_handler = [](int) {
        ticks = ticks + 1;
        if (ticks >= 20) *flag = 1;
    };
    itimerval often = {{0, 2000}, {0, 2000}};
    sigaction(SIGALRM, &action, nullptr);
    CHECK(cuStreamWaitValue32(stream, address_of(flag), 1, CU_STREAM_WAIT_VALUE_EQ));
    append(stream, word, 2);
    setitimer(ITIMER_REAL, &often, nullptr);
    CHECK(cuStreamSynchronize(stream));
    EXPECT(*flag == 1 && value_at(word) == 12);
    // Calls that need the operating system must also bear the interruptions.
    for (int i = 0; i < 20; i++) CHECK(cuMemFreeHost(pinned(MiB)));
}
