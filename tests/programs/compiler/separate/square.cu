// Device code alone: nothing on the host pulls this file out of an archive.
__device__ int squared(int value) { return value * value; }
