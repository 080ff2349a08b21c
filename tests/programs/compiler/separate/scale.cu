// Defines variables for main.cu, and a static kernel whose name main.cu also uses.
__device__ int scale;
__managed__ int total = 1000;

__device__ int scaled(int value) { return value * scale; }

static __global__ void combine(int value) { scale = value; }

void set_scale(int value) { combine<<<1, 1>>>(value); }
