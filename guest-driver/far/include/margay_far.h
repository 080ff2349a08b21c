/* Far memory: host memory on another node of a Margay cluster. SPDX-License-Identifier: Apache-2.0
 *
 *     void *table;
 *     if (margayFarAlloc(&table, size, NULL) != 0) ...
 *     cudaMemcpy(table, rows, size, cudaMemcpyDefault);
 *     cudaMemcpyAsync(on_gpu, table, size, cudaMemcpyDefault, stream);
 *     margayFarFree(table);
 *
 * Only copies can use the address: neither the processor nor a kernel can.
 *
 * Each function returns 0, or a code that means the same as a CUresult and as a cudaError_t. There
 * is no library to link, but for -ldl with glibc before 2.34. On any other driver than Margay's,
 * each returns 801, "not supported".
 */
#ifndef MARGAY_FAR_H
#define MARGAY_FAR_H

#include <dlfcn.h>
#include <stddef.h>
#include <string.h>

enum { MARGAY_FAR_NOT_SUPPORTED = 801 };

/* Not for programs. Stores a function of the driver's in the pointer at `function`, if it has it. */
static inline int margayFarFind_(void *function, const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    void *symbol = driver ? dlsym(driver, name) : NULL;
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

/* Allocates `size` bytes of zeros, aligned to 4 KiB. They outlive resets of devices.
 *
 * `node` is NULL for any node that has room. Otherwise it names one of those that the host's --far
 * options allow, as HOST, HOST:PORT or what margayFarGetNode gives.
 *
 * Returns 1 for a size of zero or another name, 2 if no node grants it, and 801 without --far. */
static inline int margayFarAlloc(void **pointer, size_t size, const char *node) {
    int (*call)(void **, size_t, const char *);
    return margayFarFind_(&call, "margayFarAlloc_v1") ? call(pointer, size, node) : MARGAY_FAR_NOT_SUPPORTED;
}

/* Frees an allocation, once the copies of it that are queued have run. NULL is ignored.
 *
 * Returns 1 for any other address. It succeeds even if the node is lost. */
static inline int margayFarFree(void *pointer) {
    int (*call)(void *);
    return margayFarFind_(&call, "margayFarFree_v1") ? call(pointer) : MARGAY_FAR_NOT_SUPPORTED;
}

/* Writes the address of the node that holds a byte of far memory, such as "rdma://mem1:7451".
 *
 * Returns 1 for other memory, or if the string does not fit in `size` bytes. */
static inline int margayFarGetNode(char *name, size_t size, const void *pointer) {
    int (*call)(char *, size_t, const void *);
    return margayFarFind_(&call, "margayFarGetNode_v1") ? call(name, size, pointer) : MARGAY_FAR_NOT_SUPPORTED;
}

#endif
