/* Named cases and checks for self-checking CUDA programs, in C and C++.
 *
 *     CASE(a_fresh_stream_is_idle) {
 *         cudaStream_t stream;
 *         CHECK(cudaStreamCreate(&stream));
 *         EXPECT_ERROR(cudaErrorInvalidValue, cudaStreamGetFlags(stream, NULL));
 *     }
 *
 * This file supplies main(). Each case runs in a process of its own, forked before CUDA is
 * initialised, so a sticky error or a crash ends that case alone. `PROGRAM CASE...` runs the named
 * cases, and one named case runs without a fork, for debuggers. The exit status is 0 if no case
 * failed, 77 if all were skipped, and 1 otherwise.
 */
#ifndef MARGAY_TESTS_CHECK_H
#define MARGAY_TESTS_CHECK_H

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHECK_PASSED = 0, CHECK_FAILED = 1, CHECK_SKIPPED = 77 };

/* Defines a case. Cases run in the order of their definitions. */
#define CASE(name)                                                     \
    static void case_##name(void);                                     \
    __attribute__((constructor)) static void register_##name(void) {   \
        static struct check_case entry = {#name, case_##name, __LINE__, NULL}; \
        check_register(&entry);                                        \
    }                                                                  \
    static void case_##name(void)

/* Fails the case with a printf-style message. Like every check, it may be used on any thread. */
#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)

/* Ends the case as skipped, for a machine that lacks what it needs. */
#define SKIP(reason) check_skip(reason)

/* A driver or runtime call must succeed. */
#define CHECK(...) EXPECT_ERROR(0, __VA_ARGS__)

/* A driver or runtime call must return `expected`. */
#define EXPECT_ERROR(expected, ...) \
    check_status(__FILE__, __LINE__, #__VA_ARGS__, (int)(__VA_ARGS__), #expected, (int)(expected))

/* A condition must hold. */
#define EXPECT(...) ((__VA_ARGS__) ? (void)0 : FAIL("%s is false", #__VA_ARGS__))

/* Two integers, handles or pointers must be equal. */
#define EXPECT_EQ(actual, expected) \
    check_equal(__FILE__, __LINE__, #actual, (long long)(actual), (long long)(expected))

/* Two buffers must hold the same bytes. */
#define EXPECT_BYTES(actual, expected, size) \
    check_bytes(__FILE__, __LINE__, #actual, actual, expected, size)

struct check_case {
    const char *name;
    void (*run)(void);
    int line;
    struct check_case *next;
};

static struct check_case *check_cases;

static inline void check_register(struct check_case *entry) {
    struct check_case **place = &check_cases;
    while (*place && (*place)->line < entry->line) place = &(*place)->next;
    entry->next = *place;
    *place = entry;
}

__attribute__((noreturn, format(printf, 3, 4))) static inline void
check_fail(const char *file, int line, const char *format, ...) {
    va_list arguments;
    fflush(stdout);
    fprintf(stderr, "%s:%d: ", file, line);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    /* Exit handlers could wait for work that the failure has left blocked. */
    _exit(CHECK_FAILED);
}

__attribute__((noreturn)) static inline void check_skip(const char *reason) {
    printf("skipping: %s\n", reason);
    fflush(stdout);
    _exit(CHECK_SKIPPED);
}

static inline void check_status(const char *file, int line, const char *call, int status,
                                const char *expected_name, int expected) {
    if (status == expected) return;
    if (expected == 0) check_fail(file, line, "%s returned error %d", call, status);
    check_fail(file, line, "%s returned %d, not %s (%d)", call, status, expected_name, expected);
}

static inline void check_equal(const char *file, int line, const char *what, long long actual,
                               long long expected) {
    if (actual != expected)
        check_fail(file, line, "%s is %lld (%#llx), not %lld (%#llx)", what, actual,
                   (unsigned long long)actual, expected, (unsigned long long)expected);
}

static inline void check_bytes(const char *file, int line, const char *what, const void *actual,
                               const void *expected, size_t size) {
    const unsigned char *left = (const unsigned char *)actual;
    const unsigned char *right = (const unsigned char *)expected;
    size_t at = 0;
    if (size == 0 || memcmp(left, right, size) == 0) return;
    while (at + 1 < size && left[at] == right[at]) at++;
    check_fail(file, line, "byte %zu of %zu in %s is %#04x, not %#04x", at, size, what, left[at],
               right[at]);
}

/* Runs a case in a child process, prints its verdict, and returns it. */
static int check_run_apart(const struct check_case *entry) {
    int status, verdict;
    pid_t child;
    fflush(NULL);
    child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        entry->run();
        exit(CHECK_PASSED);
    }
    if (child < 0 || waitpid(child, &status, 0) != child) FAIL("cannot run %s", entry->name);
    if (WIFSIGNALED(status)) fprintf(stderr, "ended by signal %d\n", WTERMSIG(status));
    verdict = WIFEXITED(status) ? WEXITSTATUS(status) : CHECK_FAILED;
    if (verdict != CHECK_PASSED && verdict != CHECK_SKIPPED) verdict = CHECK_FAILED;
    printf("%s %s\n", verdict == CHECK_PASSED ? "ok" : verdict == CHECK_FAILED ? "FAILED" : "skipped",
           entry->name);
    return verdict;
}

static const struct check_case *check_find(const char *name) {
    const struct check_case *entry = check_cases;
    while (entry && strcmp(entry->name, name) != 0) entry = entry->next;
    if (!entry) FAIL("there is no case named %s", name);
    return entry;
}

/* The verdict on several cases: a failure outweighs a pass, and a pass a skip. */
static int check_combine(int first, int second) {
    if (first == CHECK_FAILED || second == CHECK_FAILED) return CHECK_FAILED;
    return first == CHECK_SKIPPED ? second : first;
}

int main(int argc, char **argv) {
    int verdict = CHECK_SKIPPED;
    if (!check_cases) FAIL("the program defines no case");
    if (argc == 2) {
        check_find(argv[1])->run();
        printf("ok %s\n", argv[1]);
        return CHECK_PASSED;
    }
    for (int i = 1; i < argc; i++)
        verdict = check_combine(verdict, check_run_apart(check_find(argv[i])));
    if (argc == 1)
        for (const struct check_case *entry = check_cases; entry; entry = entry->next)
            verdict = check_combine(verdict, check_run_apart(entry));
    return verdict;
}

#endif
