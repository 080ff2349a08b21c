/* Stands in for every library on the host, and compares each call with the script. */
#include <cuda.h>
#include <stdlib.h>

#include "script.h"

static CUstream seen_stream;

static uint64_t handle_of(uint64_t object) { return 0x1000 + object; }

/* Checks one argument and answers it. Returns whether it was as expected. */
static int serve(const struct argument *argument, uint64_t word) {
    void *pointer = (void *)word;
    uint64_t handle = handle_of(argument->value);
    unsigned flags;
    size_t size;
    switch (argument->role) {
    case VALUE:
    case FLOATING:
        return memcmp(&word, &argument->value, argument->len) == 0;
    case OBJECT:
        return memcmp(&word, &handle, argument->len) == 0;
    case NEW:
        memcpy(pointer, &handle, argument->len);
        return 1;
    case STREAM:
        seen_stream = pointer;
        return cuStreamGetFlags(pointer, &flags) == CUDA_SUCCESS && flags == CU_STREAM_NON_BLOCKING;
    case GRAPH:
        return cuGraphGetNodes(pointer, NULL, &size) == CUDA_SUCCESS;
    case DEVICE:
        return word % BUFFER_ALIGNMENT == argument->value && cuMemGetAddressRange(NULL, &size, word) == CUDA_SUCCESS;
    case GET_STREAM:
        *(CUstream *)pointer = seen_stream;
        return 1;
    case CONSTANTS: {
        unsigned char *constants = *(unsigned char **)pointer = malloc(argument->len);
        for (size_t i = 0; i < argument->len; i++) constants[i] = constant(i);
        return 1;
    }
    default:
        if (argument->is_sent && memcmp(pointer, before(argument), argument->len) != 0) return 0;
        memcpy(pointer, after(argument), argument->len);
        return 1;
    }
}

static uint64_t record(const char *name, const uint64_t *words) {
    static const struct step *step;
    do step = next_step(step);
    while (step && step->may_be_remembered && strcmp(step->name, name) != 0);
    if (!step || strcmp(step->name, name) != 0) {
        fprintf(stderr, "%s came in place of %s\n", name, step ? step->name : "the end");
        return 1;
    }
    const struct argument *argument = first_argument(step);
    for (size_t i = 0; i < step->count; i++, argument = next_argument(argument))
        if (!serve(argument, words[i])) {
            fprintf(stderr, "argument %zu of %s arrived as %#lx\n", i, name, words[i]);
            return 1;
        }
    return step->result;
}

/* A definition of each function, which calls record(). */
#include EXPORTS
