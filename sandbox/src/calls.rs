//! seccomp: the system calls that a worker may make. Any other fails, and is [logged](crate::denial).

use std::collections::BTreeMap;

use seccompiler::{
    BpfProgram, Error, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, TargetArch,
};
use syscalls::Sysno::{self, *};

use crate::policy::Profile;

/// What the worker, the C library and the dynamic loader need, with any arguments.
#[rustfmt::skip]
const COMMON: &[Sysno] = &[
    // Memory.
    brk, madvise, membarrier, memfd_create, mincore, mmap, mprotect, mremap, msync, munmap,
    // Descriptors and files.
    access, close, dup, dup2, dup3, faccessat, faccessat2, fallocate, fstat, ftruncate, getcwd,
    getdents64, lseek, lstat, newfstatat, open, openat, pread64, pwrite64, read, readlink,
    readlinkat, readv, stat, statx, unlink, unlinkat, write, writev,
    // Waiting, and the sockets that it was given.
    epoll_create1, epoll_ctl, epoll_pwait, epoll_wait, eventfd2, pipe2, poll, ppoll, recvfrom,
    recvmsg, sendmsg, sendto, shutdown,
    // Threads and signals.
    exit, exit_group, futex, getcpu, restart_syscall, rseq, rt_sigaction, rt_sigprocmask,
    rt_sigreturn, sched_getaffinity, sched_yield, set_robust_list, sigaltstack, pause,
    // Time, and facts about itself.
    clock_getres, clock_gettime, clock_nanosleep, getegid, geteuid, getgid, getpid, getrandom,
    getrusage, gettid, gettimeofday, getuid, nanosleep, sysinfo, time, uname,
    // Segments in the tenant's IPC namespace.
    shmat, shmctl, shmdt, shmget,
];

/// What NVIDIA's driver and libraries need besides.
#[rustfmt::skip]
const NVIDIA: &[Sysno] = &[
    // NUMA and locked memory.
    get_mempolicy, mbind, mlock, munlock, set_mempolicy,
    // Its cache and shared files.
    fchmod, fdatasync, flock, fstatfs, fsync, mkdir, mkdirat, rename, renameat, renameat2, rmdir,
    statfs, umask, utimensat,
    // Unix sockets in the tenant's network namespace.
    accept, accept4, bind, connect, getpeername, getsockname, getsockopt, listen, setsockopt,
    // Waiting and scheduling.
    epoll_create, eventfd, getppid, getpriority, getrlimit, pipe, pselect6, sched_get_priority_max,
    sched_get_priority_min, sched_getparam, sched_getscheduler, select, timerfd_create,
    timerfd_gettime, timerfd_settime, times,
];

/// Calls that are tried as a matter of course, by code that copes without them. They fail with
/// `ENOSYS`, unlogged. `clone3` has its flags where no filter can read them, and NVIDIA's driver
/// tries to make its device nodes and their links in `/dev/char` at each start.
const ABSENT: &[Sysno] = &[clone3, mknod, mknodat, symlink, symlinkat];

/// Hints to the scheduler. They succeed and do nothing, since a filter cannot tell the id of one of
/// the worker's threads from that of another process.
const IGNORED: &[Sysno] = &[
    sched_setaffinity,
    sched_setparam,
    sched_setscheduler,
    setpriority,
];

const FCNTL_COMMANDS: [i32; 14] = [
    libc::F_DUPFD,
    libc::F_DUPFD_CLOEXEC,
    libc::F_GETFD,
    libc::F_SETFD,
    libc::F_GETFL,
    libc::F_SETFL,
    libc::F_ADD_SEALS,
    libc::F_GET_SEALS,
    libc::F_GETLK,
    libc::F_SETLK,
    libc::F_SETLKW,
    libc::F_OFD_GETLK,
    libc::F_OFD_SETLK,
    libc::F_OFD_SETLKW,
];

const PR_GET_AUXV: i32 = 0x4155_5856;
const PRCTL_OPTIONS: [i32; 8] = [
    PR_GET_AUXV,
    libc::PR_SET_PDEATHSIG,
    libc::PR_SET_NAME,
    libc::PR_GET_NAME,
    libc::PR_SET_TIMERSLACK,
    libc::PR_GET_TIMERSLACK,
    libc::PR_CAPBSET_READ,
    libc::PR_SET_VMA,
];

/// Whatever else a terminal or a file system would obey is left out.
const HARMLESS_IOCTLS: [u64; 3] = [libc::TCGETS, libc::FIONBIO, libc::FIONREAD];

/// Masks and values of the requests in NVIDIA's open kernel modules: type `F` on the GPUs and the
/// control device, and small numbers and the two of initialization on `nvidia-uvm`.
const NVIDIA_IOCTLS: [(u64, u64); 3] = [
    (0xff00, (b'F' as u64) << 8),
    (0xffff_f800, 0),
    (0xffff_fffc, 0x3000_0000),
];

/// The calls that a filter matches. One without rules matches whatever its arguments.
#[derive(Default)]
struct Calls(BTreeMap<i64, Vec<SeccompRule>>);

impl Calls {
    fn any(mut self, calls: &[Sysno]) -> Self {
        let unconditional = |call: &Sysno| (call.id().into(), Vec::new());
        self.0.extend(calls.iter().map(unconditional));
        self
    }

    /// Matches a call whose argument, taken as 32 bits and masked, is one of the values.
    fn masked(
        mut self,
        call: Sysno,
        argument: u8,
        values: impl IntoIterator<Item = (u64, u64)>,
    ) -> Result<Self, Error> {
        for (mask, value) in values {
            let comparison = SeccompCmpOp::MaskedEq(mask);
            let condition =
                SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value)?;
            let rules = self.0.entry(call.id().into()).or_default();
            rules.push(SeccompRule::new(vec![condition])?);
        }
        Ok(self)
    }

    fn exact(self, call: Sysno, argument: u8, values: &[i32]) -> Result<Self, Error> {
        let exact = |&value| (u32::MAX.into(), bits(value));
        self.masked(call, argument, values.iter().map(exact))
    }

    fn apply(self, matched: SeccompAction, otherwise: SeccompAction) -> Result<(), Error> {
        let filter = SeccompFilter::new(self.0, otherwise, matched, TargetArch::x86_64)?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
    }
}

fn bits(value: i32) -> u64 {
    value.cast_unsigned().into()
}

fn allowed(profile: Profile) -> Result<Calls, Error> {
    let itself = [std::process::id().cast_signed()];
    let namespaces = libc::CLONE_NEWNS
        | libc::CLONE_NEWCGROUP
        | libc::CLONE_NEWUTS
        | libc::CLONE_NEWIPC
        | libc::CLONE_NEWUSER
        | libc::CLONE_NEWPID
        | libc::CLONE_NEWNET;
    let thread = (
        bits(libc::CLONE_THREAD | namespaces),
        bits(libc::CLONE_THREAD),
    );
    let calls = Calls::default()
        .any(COMMON)
        // Of several filters the strictest answer counts, so theirs stand.
        .any(ABSENT)
        .any(IGNORED)
        .masked(clone, 0, [thread])?
        .exact(kill, 0, &itself)?
        .exact(tgkill, 0, &itself)?
        .exact(prlimit64, 0, &[0])?
        .exact(socketpair, 0, &[libc::AF_UNIX])?
        .exact(fcntl, 1, &FCNTL_COMMANDS)?
        .exact(prctl, 0, &PRCTL_OPTIONS)?
        .masked(ioctl, 1, HARMLESS_IOCTLS.map(|one| (u32::MAX.into(), one)))?;
    match profile {
        Profile::Cpu => Ok(calls),
        Profile::Nvidia => calls
            .any(NVIDIA)
            .exact(socket, 0, &[libc::AF_UNIX])?
            .masked(ioctl, 1, NVIDIA_IOCTLS),
    }
}

/// Applies the profile to this thread and those that it starts.
pub fn restrict(profile: Profile) -> Result<(), Error> {
    for (calls, errno) in [(ABSENT, libc::ENOSYS), (IGNORED, 0)] {
        let answer = SeccompAction::Errno(errno.cast_unsigned());
        Calls::default()
            .any(calls)
            .apply(answer, SeccompAction::Allow)?;
    }
    allowed(profile)?.apply(SeccompAction::Allow, SeccompAction::Trap)
}
