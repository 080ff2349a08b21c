extern "C" __global__ void count(unsigned *counter) { atomicAdd(counter, 1); }
