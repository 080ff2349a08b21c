// The benchmark's kernels, in the common subset of CUDA and OpenCL C. Each reads `a` and `b` and
// writes `out`, and a block has 256 threads.

#ifdef __OPENCL_VERSION__
#define KERNEL __kernel
#define GLOBAL __global
#define SHARED __local
#define THREAD_X ((int)get_local_id(0))
#define THREAD_Y ((int)get_local_id(1))
#define BLOCK_X ((int)get_group_id(0))
#define BLOCK_Y ((int)get_group_id(1))
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE)
#else
#define KERNEL extern "C" __global__
#define GLOBAL
#define SHARED __shared__
#define THREAD_X ((int)threadIdx.x)
#define THREAD_Y ((int)threadIdx.y)
#define BLOCK_X ((int)blockIdx.x)
#define BLOCK_Y ((int)blockIdx.y)
#define SYNC() __syncthreads()
#endif

#define THREADS 256
#define TILE 16
#define PARAMETERS GLOBAL const float *a, GLOBAL const float *b, GLOBAL float *out, int n

KERNEL void vector_add(PARAMETERS) {
    int i = BLOCK_X * THREADS + THREAD_X;
    if (i < n) {
        out[i] = a[i] + b[i];
    }
}

KERNEL void matrix_product(PARAMETERS) {
    SHARED float left[TILE][TILE];
    SHARED float right[TILE][TILE];
    int x = THREAD_X, y = THREAD_Y;
    int row = BLOCK_Y * TILE + y, column = BLOCK_X * TILE + x;
    float sum = 0;
    for (int start = 0; start < n; start += TILE) {
        left[y][x] = a[row * n + start + x];
        right[y][x] = b[(start + y) * n + column];
        SYNC();
#pragma unroll
        for (int k = 0; k < TILE; k++) {
            sum += left[y][k] * right[k][x];
        }
        SYNC();
    }
    out[row * n + column] = sum;
}

KERNEL void reduction(PARAMETERS) {
    SHARED float sums[THREADS];
    int thread = THREAD_X, i = BLOCK_X * THREADS + thread;
    sums[thread] = i < n ? a[i] : 0;
    SYNC();
    for (int span = THREADS / 2; span > 0; span /= 2) {
        if (thread < span) {
            sums[thread] += sums[thread + span];
        }
        SYNC();
    }
    if (thread == 0) {
        out[BLOCK_X] = sums[0];
    }
}

// Counts the iterations until a point escapes the Mandelbrot set's bound, in an n by n picture.
KERNEL void mandelbrot(PARAMETERS) {
    int column = BLOCK_X * TILE + THREAD_X, row = BLOCK_Y * TILE + THREAD_Y, steps = 0;
    float re = column * (2.5f / n) - 2, im = row * (2.5f / n) - 1.25f;
    for (float x = 0, y = 0; steps < 256 && fma(x, x, y * y) <= 4; steps++) {
        float next = fma(x, x, fma(-y, y, re));
        y = fma(x + x, y, im);
        x = next;
    }
    out[row * n + column] = steps;
}

// Counts the steps of the 3x + 1 sequence, in 32 bits. This diverges more, since neighbours have
// unrelated counts, and each step is only a few cheap instructions.
KERNEL void collatz(PARAMETERS) {
    int i = BLOCK_X * THREADS + THREAD_X, steps = 0;
    if (i < n) {
        for (unsigned x = i + 1; x != 1 && steps < 1000; steps++) {
            if (x & 1) {
                x = 3 * x + 1;
            } else {
                x /= 2;
            }
        }
        out[i] = steps;
    }
}
