/* Which namespaces must the workers of one VM share, for CUDA IPC to work between them? */
#define _GNU_SOURCE
#include <sched.h>
#include <sys/mman.h>

#include "probe.h"

enum { PATTERN = 0x5eed1234 };

struct meeting {
    CUipcMemHandle handle;
    CUresult result;
    unsigned seen;
};

static void import(struct meeting *meeting) {
    CUdeviceptr address;
    start_cuda();
    meeting->result = cuIpcOpenMemHandle(&address, meeting->handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    if (meeting->result == CUDA_SUCCESS) CHECK(cuMemcpyDtoH(&meeting->seen, address, sizeof meeting->seen));
}

static int exit_status(pid_t child) {
    int status;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : CHECK_FAILED;
}

/* Exports an allocation to a process that has the namespaces in `flags` to itself. */
static struct meeting share_across(int flags) {
    struct meeting *meeting =
        mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CUdeviceptr address;
    int gate[2], status;
    pid_t child;
    EXPECT(meeting != MAP_FAILED && pipe(gate) == 0);
    child = fork();
    if (child == 0) {
        char byte;
        close(gate[1]);
        if (read(gate[0], &byte, 1) != 1) _exit(CHECK_FAILED);
        if (flags && unshare(flags) != 0) _exit(CHECK_SKIPPED);
        /* A new PID namespace holds only the children. */
        child = fork();
        if (child == 0) import(meeting);
        _exit(child == 0 ? CHECK_PASSED : exit_status(child));
    }
    start_cuda();
    CHECK(cuMemAlloc(&address, 2 << 20));
    CHECK(cuMemsetD32(address, PATTERN, 1));
    CHECK(cuCtxSynchronize());
    CHECK(cuIpcGetMemHandle(&meeting->handle, address));
    EXPECT(write(gate[1], "", 1) == 1);
    status = exit_status(child);
    if (status == CHECK_SKIPPED) SKIP("this process may not make namespaces");
    EXPECT_EQ(status, CHECK_PASSED);
    if (meeting->result == CUDA_SUCCESS) EXPECT_EQ(meeting->seen, PATTERN);
    return *meeting;
}

static void report(const char *kind, int flags) {
    CUresult result = share_across(flags).result;
    FINDING("across %s namespaces, opening a handle %s (%d)", kind, result ? "fails" : "works", result);
}

CASE(within_the_same_namespaces) { CHECK(share_across(0).result); }
CASE(across_pid_namespaces) { report("PID", CLONE_NEWPID); }
CASE(across_ipc_namespaces) { report("IPC", CLONE_NEWIPC); }
CASE(across_network_namespaces) { report("network", CLONE_NEWNET); }
CASE(across_user_namespaces) { report("user", CLONE_NEWUSER); }
