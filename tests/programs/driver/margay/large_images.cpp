// Images of a megabyte, which differ only in the value of their one variable.
#include <string>

#include "driver/support.h"

static std::string image_of(unsigned value) {
    return ".version 7.0\n.target sm_70\n.address_size 64\n// " + std::string(1 << 20, 'x') +
           "\n.visible .global .align 4 .u32 value = " + std::to_string(value) + ";\n";
}

static void expect_value(unsigned expected) {
    CUdeviceptr address;
    unsigned value;
    CHECK(cuModuleGetGlobal(&address, NULL, module, "value"));
    CHECK(cuMemcpyDtoH(&value, address, sizeof value));
    EXPECT_EQ(value, expected);
}

static void load_both_ways(unsigned value) {
    CUlibrary library;
    start();
    CHECK(cuModuleLoadData(&module, image_of(value).c_str()));
    expect_value(value);
    CHECK(cuLibraryLoadData(&library, image_of(value).c_str(), NULL, NULL, 0, NULL, NULL, 0));
    CHECK(cuLibraryGetModule(&module, library));
    expect_value(value);
}

CASE(one) { load_both_ways(1); }

CASE(another) { load_both_ways(2); }
