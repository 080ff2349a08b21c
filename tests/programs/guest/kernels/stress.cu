extern "C" __global__ void mix(unsigned *words, unsigned salt) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    words[i] = words[i] * 31 + salt + i;
}

extern "C" __global__ void forever(volatile unsigned *counter) {
    for (;;) *counter = *counter + 1;
}
