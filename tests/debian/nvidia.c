/* Stands in for NVIDIA's driver: it needs what that needs of the system, and has the CPU device
 * do the rest. */

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static void require(int holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(EXIT_FAILURE);
    }
}

__attribute__((constructor)) static void start(void) {
    /* No module serves these, so an open that passes every check ends with ENXIO. */
    const char *nodes[] = {"/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia-uvm"};
    for (int i = 0; i < 3; i++)
        require(open(nodes[i], O_RDWR) == -1 && errno == ENXIO, nodes[i]);

    const char *files[] = {"/proc/devices", "/proc/modules", "/sys/bus/pci/devices"};
    for (int i = 0; i < 3; i++)
        require(access(files[i], R_OK) == 0, files[i]);

    struct rlimit locked;
    require(!getrlimit(RLIMIT_MEMLOCK, &locked) && locked.rlim_cur == RLIM_INFINITY, "memlock");
    int all = PROT_READ | PROT_WRITE | PROT_EXEC;
    require(mmap(NULL, 1, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED, "code pages");
}
