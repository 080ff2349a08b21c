/* Clients under load, and those that kill them. Each case is run alone, and takes its sizes from
 * the environment. Those that print "ready" then expect something to be done to their VM. */
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

#include "check.h"
#include "stress.ptx.h"

#define MIB ((size_t)1 << 20)
#define BLOCK 256

/* The exit status of a client that got an error where it may: never one that got a wrong result. */
enum { LOST_ITS_GPU = 3 };
#define TRY(...) ((__VA_ARGS__) == CUDA_SUCCESS ? (void)0 : _exit(LOST_ITS_GPU))

static CUcontext context;
static CUfunction mix, forever;

static size_t setting(const char *name) {
    if (!getenv(name)) FAIL("set %s", name);
    return strtoul(getenv(name), NULL, 10);
}

static void say_ready(void) {
    puts("ready");
    fflush(stdout);
}

static int input_has_ended(int milliseconds) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&input, 1, milliseconds) != 0;
}

static void *map(size_t len, int flags, int fd) {
    void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, flags | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
    EXPECT(memory != MAP_FAILED);
    return memory;
}

static pid_t spawn(void) {
    const pid_t child = fork();
    EXPECT(child >= 0);
    return child;
}

static int ending_of(pid_t child) {
    int status;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    return status;
}

static void start(void) {
    CUmodule module;
    TRY(cuInit(0));
    TRY(cuDevicePrimaryCtxRetain(&context, 0));
    TRY(cuCtxSetCurrent(context));
    TRY(cuModuleLoadData(&module, stress_ptx));
    TRY(cuModuleGetFunction(&mix, module, "mix"));
    TRY(cuModuleGetFunction(&forever, module, "forever"));
}

/* Sends random words through fresh memory and a kernel, and checks every one that comes back. */
static void checked_round(size_t len, unsigned *seed) {
    const unsigned count = (unsigned)(len / sizeof count), first = (unsigned)rand_r(seed);
    unsigned salt = (unsigned)rand_r(seed), *pinned, *pageable = malloc(len);
    CUdeviceptr device;
    void *arguments[] = {&device, &salt};
    TRY(cuMemAllocHost((void **)&pinned, len));
    TRY(cuMemAlloc(&device, len));
    unsigned *const from = salt & 1 ? pinned : pageable, *const to = salt & 1 ? pageable : pinned;
    for (unsigned i = 0; i < count; i++) from[i] = first ^ i;
    TRY(cuMemcpyHtoDAsync(device, from, len, NULL));
    TRY(cuLaunchKernel(mix, count / BLOCK, 1, 1, BLOCK, 1, 1, 0, NULL, arguments, NULL));
    TRY(cuMemcpyDtoHAsync(to, device, len, NULL));
    TRY(cuCtxSynchronize());
    for (unsigned i = 0; i < count; i++) EXPECT_EQ(to[i], (first ^ i) * 31 + salt + i);
    TRY(cuMemFree(device));
    TRY(cuMemFreeHost(pinned));
    free(pageable);
}

/* It ends well if its input does, and with LOST_ITS_GPU at the first error. */
CASE(churns) {
    unsigned seed = 1, *held;
    CUdeviceptr device;
    start();
    TRY(cuMemAllocHost((void **)&held, 16 * MIB));
    TRY(cuMemAlloc(&device, 16 * MIB));
    checked_round(2 * MIB, &seed);
    say_ready();
    do checked_round(2 * MIB, &seed);
    while (!input_has_ended(20));
    /* Guest and worker must still mean the same pages by what was pinned all along. */
    TRY(cuMemsetD32(device, seed, 4 * MIB));
    TRY(cuMemcpyDtoH(held, device, 16 * MIB));
    for (size_t i = 0; i < 4 * MIB; i += 1024) EXPECT_EQ(held[i], seed);
}

CASE(prints_free_memory) {
    size_t free_bytes, total;
    start();
    CHECK(cuMemGetInfo(&free_bytes, &total));
    printf("%zu of %zu\n", free_bytes, total);
}

static void start_endless_kernel(void) {
    volatile unsigned *counter;
    void *arguments[] = {&counter};
    CHECK(cuMemHostAlloc((void **)&counter, MIB, CU_MEMHOSTALLOC_DEVICEMAP));
    *counter = 0;
    CHECK(cuLaunchKernel(forever, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL));
    while (*counter == 0) usleep(1000);
}

CASE(runs_an_endless_kernel) {
    start();
    start_endless_kernel();
    say_ready();
    EXPECT(cuCtxSynchronize() != CUDA_SUCCESS);
}

static size_t pinned_bytes(void) {
    FILE *file = fopen("/sys/class/misc/margay0/pinned_bytes", "r");
    size_t bytes;
    EXPECT(file && fscanf(file, "%zu", &bytes) == 1);
    fclose(file);
    return bytes;
}

/* Keeps the device writing to this process's memory: by copies both ways, or by a kernel. */
static void be_a_victim(size_t round, size_t len, int ready) {
    void *host;
    CUdeviceptr device;
    start();
    if (round % 2) {
        CHECK(cuMemHostRegister(host = map(len, MAP_PRIVATE, -1), len, 0));
    } else {
        CHECK(cuMemAllocHost(&host, len));
    }
    CHECK(cuMemAlloc(&device, len));
    CHECK(cuMemsetD8(device, 0xdd, len));
    if (round % 3 == 2) start_endless_kernel();
    EXPECT(write(ready, "", 1) == 1);
    for (;;) {
        for (int i = 0; i < 4; i++) {
            CHECK(cuMemcpyDtoHAsync(host, device, len, NULL));
            CHECK(cuMemcpyHtoDAsync(device, host, len, NULL));
        }
        CHECK(cuCtxSynchronize());
    }
}

/* The kernel hands out the pages that were freed last, so the canaries land on the victim's. */
CASE(a_killed_client_writes_to_no_freed_page) {
    const size_t len = setting("MIB") * MIB, page = 4096;
    unsigned seed = 1;
    for (size_t round = 0; round < setting("ROUNDS"); round++) {
        int ready[2];
        char byte;
        EXPECT(pipe(ready) == 0);
        const pid_t victim = spawn();
        if (victim == 0) be_a_victim(round, len, ready[1]);
        close(ready[1]);
        EXPECT(read(ready[0], &byte, 1) == 1);
        close(ready[0]);
        usleep((useconds_t)rand_r(&seed) % 200000);
        kill(victim, SIGKILL);
        EXPECT_EQ(ending_of(victim), SIGKILL);
        while (pinned_bytes() != 0) usleep(100);
        unsigned *const canaries = map(len + 8 * MIB, MAP_PRIVATE, -1);
        const size_t count = (len + 8 * MIB) / sizeof *canaries, step = page / sizeof *canaries;
        for (size_t i = 0; i < count; i += step) canaries[i] = 0xca9a21e5;
        usleep(200000);
        for (size_t i = 0; i < count; i += step) EXPECT_EQ(canaries[i], 0xca9a21e5);
        munmap(canaries, len + 8 * MIB);
    }
}

static pid_t join_crowd(volatile unsigned *rounds, unsigned seed) {
    const pid_t child = spawn();
    if (child != 0) return child;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    start();
    for (;; ++*rounds) {
        checked_round((1 + (size_t)rand_r(&seed) % 128) * BLOCK * sizeof seed, &seed);
        usleep((useconds_t)rand_r(&seed) % 1000000);
    }
}

/* Keeps $CLIENTS at work, and kills them at random from when the file `go` exists until its input
 * ends. */
CASE(crowd) {
    const size_t size = setting("CLIENTS");
    volatile unsigned *const rounds = map(size * sizeof *rounds, MAP_SHARED, -1);
    pid_t *const clients = calloc(size, sizeof *clients);
    unsigned seed = (unsigned)setting("SEED"), total = 0, killed = 0, lost = 0;
    enum { GATHERING, KILLING, RECOVERING, OVER } phase = GATHERING;
    while (phase != OVER) {
        size_t working = 0;
        for (size_t i = 0; i < size; i++) {
            int status;
            if (clients[i] && waitpid(clients[i], &status, WNOHANG) > 0) {
                if (status != SIGKILL) EXPECT_EQ(status, LOST_ITS_GPU << 8);
                ++*(status == SIGKILL ? &killed : &lost);
                clients[i] = 0;
            }
            if (!clients[i]) clients[i] = join_crowd(&rounds[i], (unsigned)rand_r(&seed));
            working += rounds[i] > 1;
        }
        if (phase != KILLING) {
            usleep(100000);
            if (working == size && ++phase == KILLING) say_ready();
            continue;
        }
        if (access("go", F_OK) == 0) kill(clients[(size_t)rand_r(&seed) % size], SIGKILL);
        if (input_has_ended(rand_r(&seed) % 2000)) {
            /* Each must get on again, so none was starved. */
            for (size_t i = 0; i < size; i++) total += __sync_lock_test_and_set(&rounds[i], 0);
            phase = RECOVERING;
        }
    }
    for (size_t i = 0; i < size; i++) kill(clients[i], SIGKILL);
    for (size_t i = 0; i < size; i++) EXPECT(ending_of(clients[i]) != CHECK_FAILED << 8);
    printf("rounds %u killed %u lost %u\n", total, killed, lost);
}

/* Holds the legacy stream until the word is set. */
static volatile unsigned *close_gate(void) {
    unsigned *gate;
    CHECK(cuMemHostAlloc((void **)&gate, sizeof *gate, CU_MEMHOSTALLOC_DEVICEMAP));
    *gate = 0;
    CHECK(cuStreamWaitValue32(NULL, (CUdeviceptr)gate, 1, CU_STREAM_WAIT_VALUE_EQ));
    return gate;
}

CASE(odd_ranges_are_copied) {
    const size_t len = MIB + 5;
    char path[] = "file-XXXXXX", *const got = malloc(len);
    const int file = mkstemp(path);
    CUdeviceptr device;
    start();
    CHECK(cuMemAlloc(&device, len));
    CHECK(cuMemcpyHtoD(device, got, 0));
    CHECK(cuMemcpyDtoHAsync(got, device, 0, NULL));

    /* A shared mapping of a file on a disk cannot be pinned. */
    EXPECT(file >= 0 && ftruncate(file, (off_t)len + 1) == 0);
    char *const mapped = map(len + 1, MAP_SHARED, file);
    CHECK(cuMemHostRegister(mapped + 1, len, 0));
    CHECK(cuMemsetD8(device, 7, len));
    CHECK(cuMemcpyDtoHAsync(mapped + 1, device, len, NULL));
    CHECK(cuCtxSynchronize());
    CHECK(cuMemHostUnregister(mapped + 1));
    EXPECT(msync(mapped, len + 1, MS_SYNC) == 0 && pread(file, got, len, 1) == (ssize_t)len);
    EXPECT(mapped[0] == 0 && got[0] == 7 && memcmp(got, got + 1, len - 1) == 0);
    unlink(path);

    /* Pinned pages outlast their mapping, and a fork takes none from a pending copy. */
    char *const doomed = memset(map(len, MAP_PRIVATE, -1), 9, len);
    CHECK(cuMemHostRegister(doomed, len, 0));
    volatile unsigned *const gate = close_gate();
    CHECK(cuMemcpyHtoDAsync(device, doomed, len, NULL));
    const pid_t child = spawn();
    if (child == 0) _exit(memset(doomed, 1, len) && cuInit(0) != CUDA_ERROR_NOT_INITIALIZED);
    EXPECT_EQ(ending_of(child), 0);
    munmap(doomed, len);
    *gate = 1;
    CHECK(cuMemcpyDtoH(got, device, len));
    EXPECT(got[0] == 9 && memcmp(got, got + 1, len - 1) == 0);
    execl("/proc/self/exe", "stress", "prints_free_memory", NULL);
    FAIL("cannot exec");
}

/* One buffer is mapped again and again, so the program needs little memory of its own. */
CASE(copies_more_than_4_gib_at_once) {
    const size_t piece = 33 * MIB, len = 125 * piece;
    const int file = memfd_create("piece", 0);
    unsigned *const host = map(len, MAP_PRIVATE | MAP_NORESERVE, -1);
    unsigned word;
    CUdeviceptr device;
    EXPECT(ftruncate(file, (off_t)piece) == 0);
    for (size_t at = 0; at < len; at += piece)
        EXPECT(mmap((char *)host + at, piece, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED);
    for (unsigned i = 0; i < piece / sizeof i; i++) host[i] = i;
    start();
    CHECK(cuMemAlloc(&device, len));
    CHECK(cuMemcpyHtoD(device, host, len));
    for (size_t at = len - sizeof word; at > 7 * MIB; at -= 7 * MIB) {
        CHECK(cuMemcpyDtoH(&word, device + at, sizeof word));
        EXPECT_EQ(word, at % piece / sizeof word);
    }
    CHECK(cuMemsetD8(device + len - piece, 5, piece));
    CHECK(cuMemcpyDtoH(host, device, len));
    EXPECT(host[0] == 0x05050505 && memcmp(host, host + 1, piece - sizeof word) == 0);
}

static long long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Both ends poll for up to 100 microseconds and then sleep. A lost wake-up hangs this. */
CASE(calls_as_the_worker_falls_asleep) {
    const size_t rounds = setting("ROUNDS");
    volatile unsigned *word;
    unsigned seed = 1;
    start();
    CHECK(cuMemHostAlloc((void **)&word, sizeof *word, CU_MEMHOSTALLOC_DEVICEMAP));
    for (unsigned round = 1; round <= rounds; round++) {
        const long long end = nanoseconds() + (rand_r(&seed) % 120000 >> rand_r(&seed) % 8);
        while (nanoseconds() < end) {}
        CHECK(cuMemsetD32Async((CUdeviceptr)word, round, 1, NULL));
        if (round % 2) continue;
        CHECK(cuStreamSynchronize(NULL));
        EXPECT_EQ(*word, round);
    }
}

static pthread_barrier_t all_tried;

static void *try_a_call(void *result) {
    size_t free_bytes, total;
    CHECK(cuCtxSetCurrent(context));
    *(CUresult *)result = cuMemGetInfo(&free_bytes, &total);
    pthread_barrier_wait(&all_tried);
    return NULL;
}

CASE(runs_out_of_queues_and_recovers) {
    enum { THREADS = 1100 };
    static pthread_t threads[THREADS];
    static CUresult results[THREADS];
    unsigned refused = 0, seed = 1;
    start();
    pthread_barrier_init(&all_tried, NULL, THREADS);
    for (int i = 0; i < THREADS; i++) EXPECT(pthread_create(&threads[i], NULL, try_a_call, &results[i]) == 0);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        if (results[i] != CUDA_SUCCESS) EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, results[i]);
        refused += results[i] != CUDA_SUCCESS;
    }
    EXPECT(refused >= THREADS - 1024 && refused < THREADS);
    pthread_barrier_init(&all_tried, NULL, 1);
    EXPECT(pthread_create(threads, NULL, try_a_call, results) == 0 && pthread_join(threads[0], NULL) == 0);
    CHECK(results[0]);
    checked_round(MIB, &seed);
}

CASE(runs_out_of_handles_and_recovers) {
    CUevent event, last = NULL;
    CUresult result = CUDA_SUCCESS;
    size_t made = 0;
    start();
    for (; made <= 1 << 22 && (result = cuEventCreate(&event, 0)) == CUDA_SUCCESS; made++) last = event;
    EXPECT_ERROR(CUDA_ERROR_OUT_OF_MEMORY, result);
    EXPECT(made > (1 << 22) - 100);
    CHECK(cuEventDestroy(last));
    CHECK(cuEventCreate(&event, 0));
    CHECK(cuEventRecord(event, NULL));
    CHECK(cuEventSynchronize(event));
}

/* Starts the kernel of the file that $KERNEL names at once, with this boot's command line. */
CASE(kexec) {
    char arguments[4096] = "";
    EXPECT(read(open("/proc/cmdline", O_RDONLY), arguments, sizeof arguments - 1) > 0);
    arguments[strcspn(arguments, "\n")] = 0;
    const int kernel = open(getenv("KERNEL"), O_RDONLY), initramfs = open(getenv("INITRAMFS"), O_RDONLY);
    EXPECT_EQ(syscall(SYS_kexec_file_load, kernel, initramfs, strlen(arguments) + 1, arguments, 0L), 0);
    if (spawn() == 0) {
        /* Once this job has ended. The numbers are those of reboot(2). */
        sleep(2);
        _exit((int)syscall(SYS_reboot, 0xfee1dead, 672274793, 0x45584543, NULL));
    }
}
