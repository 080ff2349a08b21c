/* The calls that caller.c makes and recorder.c expects, as tests/libraries/recording.rs writes them. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

enum role {
    VALUE,    /* `value`, of `len` bytes */
    FLOATING, /* likewise, in a floating-point register */
    OBJECT,   /* the object numbered `value`, whose handle has `len` bytes */
    NEW,      /* a place for that object */
    STREAM,
    GRAPH,
    DEVICE,     /* device memory, `value` bytes into the caller's buffer */
    HOST,       /* `len` bytes: `before` the call if `is_sent`, and `after` it, of which `value` return */
    GET_STREAM, /* a place for the stream */
    CONSTANTS,  /* a place for the address of `len` bytes of constants */
};

enum { BUFFER_ALIGNMENT = 1 << 20 };

struct argument {
    uint64_t role, value, len, is_sent;
    /* Then `before` and `after`, for HOST, each padded to 8 bytes. */
};

struct step {
    char name[64];
    uint64_t library, may_be_remembered, result, count, size;
};

__asm__(".section .rodata\n.balign 8\nscript: .incbin \"" SCRIPT "\"\nscript_end:\n.previous");
extern const char script[] __attribute__((visibility("hidden")));
extern const char script_end[] __attribute__((visibility("hidden")));

static inline const struct step *next_step(const struct step *step) {
    const char *next = step ? (const char *)step + step->size : script;
    return next < script_end ? (const struct step *)next : NULL;
}

static inline size_t padded(const struct argument *argument) {
    return argument->role == HOST ? (argument->len + 7) / 8 * 8 : 0;
}

static inline const char *before(const struct argument *argument) { return (const char *)(argument + 1); }
static inline const char *after(const struct argument *argument) { return before(argument) + padded(argument); }
static inline const struct argument *first_argument(const struct step *step) { return (const void *)(step + 1); }

static inline const struct argument *next_argument(const struct argument *argument) {
    return (const void *)(after(argument) + padded(argument));
}

static inline unsigned char constant(size_t index) { return (unsigned char)(index % 251); }
