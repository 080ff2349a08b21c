/* Kernels come and go with the shared object that holds them, which $PLUGIN names. */

#include <dlfcn.h>

#include "check.h"

CASE(a_plugin_starts_afresh_each_time_it_is_opened) {
    for (int round = 0; round < 3; round++) {
        void *plugin = dlopen(getenv("PLUGIN"), RTLD_NOW);
        if (!plugin) FAIL("%s", dlerror());
        int (*call_and_count)(void) = (int (*)(void))dlsym(plugin, "call_and_count");
        EXPECT_EQ(call_and_count(), 1);
        EXPECT_EQ(call_and_count(), 2);
        EXPECT(dlclose(plugin) == 0);
    }
}
