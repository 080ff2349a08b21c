/* The CPU device with two functions replaced. The others are found in it, as this library's
 * dependency. VERSION is the version to report, and TROUBLE what one harmless call does instead. */
#include <unistd.h>

int cuDriverGetVersion(int *version) {
    *version = VERSION;
    return 0;
}

int cuCtxResetPersistingL2Cache(void) {
    for (;;) TROUBLE;
}
