/* Makes the script's calls on the libraries whose sonames are its arguments, and checks what comes back. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <err.h>
#include <stdlib.h>

#include "script.h"

enum { UNTOUCHED = 0xa5, MARGIN = 16, MOST_ARGUMENTS = 40, MOST_OBJECTS = 4096 };

#define EIGHT(array, i) array[i], array[i + 1], array[i + 2], array[i + 3], array[i + 4], array[i + 5], array[i + 6], array[i + 7]
#define EIGHT_OF(type) type, type, type, type, type, type, type, type
typedef uint64_t function(EIGHT_OF(double), EIGHT_OF(uint64_t), EIGHT_OF(uint64_t), EIGHT_OF(uint64_t), EIGHT_OF(uint64_t));

static uint64_t objects[MOST_OBJECTS];
static CUstream stream;
static CUgraph graph;
static CUdeviceptr buffer;

/* `memory` has room for what the argument points at, and a margin. */
static uint64_t give(const struct argument *argument, unsigned char *memory) {
    switch (argument->role) {
    case VALUE:
    case FLOATING:
        /* A short value's register may hold anything besides. */
        return argument->len < 8 ? argument->value ^ ~0ul << 8 * argument->len : argument->value;
    case OBJECT:
        return objects[argument->value];
    case STREAM:
        return (uint64_t)stream;
    case GRAPH:
        return (uint64_t)graph;
    case DEVICE:
        return buffer + argument->value;
    default:
        if (argument->is_sent) memcpy(memory, before(argument), argument->len);
        return (uint64_t)memory;
    }
}

/* Returns whether the call left `memory` as it should have. */
static int take(const struct argument *argument, const unsigned char *memory) {
    size_t written = 0;
    if (argument->role == NEW) {
        memcpy(&objects[argument->value], memory, written = argument->len);
    } else if (argument->role == GET_STREAM) {
        if (memcmp(memory, &stream, written = sizeof stream) != 0) return 0;
    } else if (argument->role == CONSTANTS) {
        const unsigned char *constants;
        memcpy(&constants, memory, written = sizeof constants);
        for (size_t i = 0; i < argument->len; i++)
            if (constants[i] != constant(i)) return 0;
    } else if (argument->role == HOST) {
        size_t returned = argument->value;
        written = argument->is_sent ? argument->len : returned;
        if (memcmp(memory, after(argument), returned) != 0) return 0;
        if (memcmp(memory + returned, before(argument) + returned, written - returned) != 0) return 0;
    }
    for (size_t i = 0; i < MARGIN / 2; i++)
        if (memory[written + i] != UNTOUCHED) return 0;
    return 1;
}

static void call(const struct step *step, const char *soname) {
    void *library = dlopen(soname, RTLD_NOW);
    function *export = library ? dlvsym(library, step->name, soname) : NULL;
    if (!export) errx(1, "%s", dlerror());
    uint64_t words[MOST_ARGUMENTS] = {0};
    double floats[8] = {0};
    unsigned char *memory[MOST_ARGUMENTS];
    const struct argument *argument = first_argument(step);
    for (size_t i = 0, word = 0, floating = 0; i < step->count; i++, argument = next_argument(argument)) {
        size_t room = padded(argument) + MARGIN;
        uint64_t given = give(argument, memory[i] = memset(malloc(room), UNTOUCHED, room));
        memcpy(argument->role == FLOATING ? (void *)&floats[floating++] : &words[word++], &given, sizeof given);
    }
    uint64_t result = export(EIGHT(floats, 0), EIGHT(words, 0), EIGHT(words, 8), EIGHT(words, 16), EIGHT(words, 24));
    if (result != step->result) errx(1, "%s returned %lu", step->name, result);
    argument = first_argument(step);
    for (size_t i = 0; i < step->count; i++, argument = next_argument(argument)) {
        if (!take(argument, memory[i])) errx(1, "%s left the wrong bytes behind argument %zu", step->name, i);
        free(memory[i]);
    }
}

int main(int count, char **sonames) {
    CUcontext context;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context) ||
        cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuGraphCreate(&graph, 0) ||
        cuMemAlloc(&buffer, 64 * BUFFER_ALIGNMENT))
        errx(1, "CUDA does not start");
    buffer += -buffer % BUFFER_ALIGNMENT;
    for (int i = 1; i < count; i++) dlopen(sonames[i], RTLD_NOW);
    size_t calls = 0;
    for (const struct step *step = next_step(NULL); step; step = next_step(step), calls++) call(step, sonames[step->library]);
    if (cuCtxSynchronize()) errx(1, "a deferred call failed");
    printf("%zu calls\n", calls);
}
