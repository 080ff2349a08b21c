/* Defines the functions that a library's list names. Define REASON first. */
#include <stdio.h>
#include <stdlib.h>

static void say_once(const char *function, char *said) {
    if (!__atomic_test_and_set(said, __ATOMIC_RELAXED))
        fprintf(stderr, "margay: %s is not supported: %s\n", function, REASON);
}

/* For a function that cannot report failure, and whose caller would go on with wrong data. */
#define NEVER (abort(), 0)

/* A status, count, pointer or structure of two statuses is returned in the same register. */
#define REFUSED(function, result)   \
    long function(void) {           \
        static char said;           \
        say_once(#function, &said); \
        return result;              \
    }

#include "refused.h"
