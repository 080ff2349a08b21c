/* The kernel module's ioctls, used directly, in a guest with 2 GiB of RAM and no other client. */
#define _GNU_SOURCE
#include <cuda.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "../../../guest-driver/kernel/margay_ioctl.h"
#include "../../../guest-driver/kernel/virtio_margay.h"
#include "check.h"

#define DEVICE "/dev/margay0"
#define PAGE ((size_t)4096)
#define MIB ((size_t)1 << 20)

#define EXPECT_ERRNO(expected, call) EXPECT_EQ((long)(call) == -1 ? errno : 0, expected)

/* The library's own open file, and an address in its window that it will not get to. */
static int client;
static uint64_t spare;

static void borrow_client(void) {
    struct stat device, file;
    CUcontext context;
    void *pinned;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemAllocHost(&pinned, PAGE));
    spare = ((uint64_t)pinned >> 40 << 40) + ((uint64_t)1 << 39);
    EXPECT(stat(DEVICE, &device) == 0);
    while (fstat(client, &file) != 0 || file.st_rdev != device.st_rdev) EXPECT(++client < 1024);
}

static int change(unsigned long call, uint64_t address, size_t len, const void *source) {
    struct margay_range range = {address, len, (uint64_t)source};
    return ioctl(client, call, &range);
}

static char *map_shared(int fd, uint64_t offset, size_t len) {
    return mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
}

static char *map_private(size_t len, int access) {
    return mmap(NULL, len, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static size_t pinned_bytes(void) {
    FILE *file = fopen("/sys/class/misc/margay0/pinned_bytes", "r");
    size_t bytes;
    EXPECT(file && fscanf(file, "%zu", &bytes) == 1);
    fclose(file);
    return bytes;
}

/* Only a hang should use up this patience. */
static void await_nothing_pinned(void) {
    for (int tries = 0; pinned_bytes() != 0; tries++) {
        EXPECT(tries < 3000);
        usleep(20000);
    }
}

static int wait_status(pid_t child) {
    int status;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    return status;
}

CASE(nothing_works_before_hello) {
    struct margay_hello hello = {.message_len = VIRTIO_MARGAY_MAX_TEXT + 1};
    EXPECT(getuid() != 0);
    client = open(DEVICE, O_RDWR);
    EXPECT_EQ(ioctl(client, MARGAY_IOC_VERSION), MARGAY_IOCTL_VERSION);
    EXPECT_ERRNO(ENOTCONN, change(MARGAY_IOC_SHARE, PAGE, PAGE, NULL));
    EXPECT_ERRNO(EINVAL, ioctl(client, MARGAY_IOC_WAIT, 0L));
    EXPECT_ERRNO(EINVAL, ioctl(client, MARGAY_IOC_RING, (long)VIRTIO_MARGAY_MAX_QUEUES));
    EXPECT_ERRNO(EFAULT, ioctl(client, MARGAY_IOC_HELLO, NULL));
    EXPECT_ERRNO(EINVAL, ioctl(client, MARGAY_IOC_HELLO, &hello));
}

CASE(shared_memory_is_zeroed_and_charged_until_it_is_unmapped) {
    const size_t len = 6 * MIB + 3 * PAGE;
    await_nothing_pinned();
    borrow_client();
    const size_t before = pinned_bytes();
    for (int round = 0; round < 2; round++) {
        EXPECT_EQ(change(MARGAY_IOC_SHARE, spare, len, NULL), 0);
        char *memory = map_shared(client, spare, len);
        EXPECT(memory != MAP_FAILED);
        EXPECT(memory[0] == 0 && memcmp(memory, memory + 1, len - 1) == 0);
        memset(memory, 0xa5, len);
        EXPECT_ERRNO(EINVAL, change(MARGAY_IOC_SHARE, spare + PAGE, PAGE, NULL));
        EXPECT_ERRNO(EINVAL, change(MARGAY_IOC_RELEASE, spare, PAGE, NULL));
        EXPECT_EQ(change(MARGAY_IOC_RELEASE, spare, len, NULL), 0);
        EXPECT_EQ(pinned_bytes(), before + len);
        munmap(memory, len);
        EXPECT_EQ(pinned_bytes(), before);
    }
}

CASE(pins_past_the_limit_are_refused) {
    const size_t too_much = 1800 * MIB;
    borrow_client();
    EXPECT_ERRNO(EDQUOT, change(MARGAY_IOC_SHARE, spare, too_much, NULL));
    EXPECT_ERRNO(EDQUOT, change(MARGAY_IOC_SHARE, spare, (size_t)1 << 62, NULL));
    EXPECT_ERRNO(EDQUOT, change(MARGAY_IOC_LEND, spare, too_much, map_private(too_much, PROT_WRITE)));
    EXPECT_ERRNO(EINVAL, change(MARGAY_IOC_SHARE, spare, -PAGE, NULL));
    EXPECT_ERRNO(EINVAL, change(MARGAY_IOC_SHARE, spare, 1, NULL));
    EXPECT_EQ(change(MARGAY_IOC_SHARE, spare, MIB, NULL), 0);
}

CASE(only_the_callers_own_writable_pages_can_be_lent) {
    await_nothing_pinned();
    borrow_client();
    const size_t before = pinned_bytes();
    char *own = map_private(2 * PAGE, PROT_READ | PROT_WRITE);
    munmap(own + PAGE, PAGE);
    EXPECT_ERRNO(EFAULT, change(MARGAY_IOC_LEND, spare, 2 * PAGE, own));
    EXPECT_ERRNO(EFAULT, change(MARGAY_IOC_LEND, spare, PAGE, map_private(PAGE, PROT_READ)));
    EXPECT_ERRNO(EFAULT, change(MARGAY_IOC_LEND, spare, PAGE, (void *)0xffffffff81000000));
    EXPECT_EQ(pinned_bytes(), before);

    EXPECT_EQ(change(MARGAY_IOC_LEND, spare, PAGE, own), 0);
    munmap(own, PAGE);
    EXPECT_EQ(pinned_bytes(), before + PAGE);
    EXPECT_ERRNO(EINVAL, map_shared(client, spare, PAGE));
    EXPECT_EQ(change(MARGAY_IOC_RELEASE, spare, PAGE, NULL), 0);
    EXPECT_EQ(pinned_bytes(), before);
}

CASE(scattered_pages_are_lent_up_to_the_most_runs) {
    const size_t len = VIRTIO_MARGAY_MAX_RUNS * PAGE;
    const int page = memfd_create("page", 0);
    char *memory = map_private(len + PAGE, PROT_NONE);
    borrow_client();
    EXPECT(ftruncate(page, PAGE) == 0);
    for (size_t at = 0; at <= len; at += PAGE)
        EXPECT(mmap(memory + at, PAGE, PROT_WRITE, MAP_SHARED | MAP_FIXED, page, 0) != MAP_FAILED);
    EXPECT_ERRNO(E2BIG, change(MARGAY_IOC_LEND, spare, len + PAGE, memory));
    EXPECT_EQ(change(MARGAY_IOC_LEND, spare, len, memory), 0);
    EXPECT_EQ(change(MARGAY_IOC_RELEASE, spare, len, NULL), 0);
}

CASE(neither_a_child_nor_another_client_reaches_a_clients_memory) {
    borrow_client();
    /* The library closes its own descriptor in a child. */
    client = dup(client);
    EXPECT_EQ(change(MARGAY_IOC_SHARE, spare, PAGE, NULL), 0);
    char *memory = map_shared(client, spare, PAGE);
    EXPECT_ERRNO(EINVAL, map_shared(open(DEVICE, O_RDWR), spare, PAGE));
    const pid_t child = fork();
    if (child == 0) {
        EXPECT_ERRNO(ENOMEM, madvise(memory, PAGE, MADV_NORMAL));
        EXPECT_ERRNO(EPERM, map_shared(client, spare, PAGE));
        EXPECT_ERRNO(EPERM, change(MARGAY_IOC_RELEASE, spare, PAGE, NULL));
        EXPECT_ERRNO(EPERM, ioctl(client, MARGAY_IOC_RING, 0L));
        _exit(0);
    }
    EXPECT_EQ(wait_status(child), 0);
    EXPECT_EQ(change(MARGAY_IOC_RELEASE, spare, PAGE, NULL), 0);
}

CASE(only_an_exported_descriptor_can_be_imported) {
    struct margay_transfer transfer = {.ticket = 12345};
    borrow_client();
    EXPECT_ERRNO(EREMOTEIO, ioctl(client, MARGAY_IOC_EXPORT, &transfer));
    transfer.fd = client;
    EXPECT_ERRNO(EINVAL, ioctl(client, MARGAY_IOC_IMPORT, &transfer));
    transfer.fd = -1;
    EXPECT_ERRNO(EBADF, ioctl(client, MARGAY_IOC_IMPORT, &transfer));
}

CASE(a_killed_waiters_memory_comes_back_though_its_child_keeps_the_file) {
    int ready[2], alive[2];
    char byte = 0;
    EXPECT(pipe(ready) == 0 && pipe(alive) == 0);
    const pid_t owner = fork();
    if (owner == 0) {
        borrow_client();
        client = dup(client);
        EXPECT_EQ(change(MARGAY_IOC_SHARE, spare, 32 * MIB, NULL), 0);
        close(alive[1]);
        if (fork() == 0) _exit((int)read(alive[0], &byte, 1));
        EXPECT(write(ready[1], &byte, 1) == 1);
        for (;;) EXPECT_EQ(ioctl(client, MARGAY_IOC_WAIT, 0L), 0);
    }
    close(ready[1]);
    EXPECT(read(ready[0], &byte, 1) == 1);
    EXPECT(pinned_bytes() >= 32 * MIB);
    kill(owner, SIGKILL);
    EXPECT_EQ(wait_status(owner), SIGKILL);
    await_nothing_pinned();
}
