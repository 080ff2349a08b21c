/* usage: loader [--call] FUNCTION LIBRARY...
 *
 * Opens each library, and prints the file from which it gets the function. With --call, prints what
 * two calls of the function return.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

/* The dynamic loader's own name for a file may be the one that it first tried. */
static int print_file(void *address) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    void *start, *end;
    while (maps && fgets(line, sizeof line, maps))
        if (sscanf(line, "%p-%p", &start, &end) == 2 && start <= address && address < end)
            return fputs(strchr(line, '/'), stdout) >= 0;
    return 0;
}

int main(int argc, char **argv) {
    int calls = argc > 1 && strcmp(argv[1], "--call") == 0;
    for (int i = 2 + calls; i < argc; i++) {
        void *library = dlopen(argv[i], RTLD_NOW);
        int (*function)(void) = library ? dlsym(library, argv[1 + calls]) : NULL;
        if (!function) {
            fprintf(stderr, "%s\n", dlerror());
            return 1;
        }
        if (calls) printf("%d %d\n", function(), function());
        else if (!print_file(function)) return 1;
    }
    return 0;
}
