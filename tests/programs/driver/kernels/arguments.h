// The arguments of the kernels in launches.cu.
#pragma once

struct Odd {
    char bytes[3];
};

struct alignas(16) Aligned {
    int words[4];
};

// Laid out like the parameters of the kernel `mixed`.
struct Mixed {
    char a;
    double b;
    short c;
    Mixed *seen;
    Odd d;
    Aligned e;
    float f;
};

struct Large {
    unsigned char bytes[4000];
};
