// Kernels that read one texel, or change one element of a surface.

extern "C" {

__global__ void fetch(float *texel, cudaTextureObject_t texture, float index, float, float) {
    *texel = tex1Dfetch<float>(texture, (int)index);
}

__global__ void sample_2d(float *texel, cudaTextureObject_t texture, float x, float y, float) {
    *texel = tex2D<float>(texture, x, y);
}

__global__ void sample_3d(float *texel, cudaTextureObject_t texture, float x, float y, float z) {
    *texel = tex3D<float>(texture, x, y, z);
}

__global__ void sample_layer(float *texel, cudaTextureObject_t texture, float x, float y,
                             float layer) {
    *texel = tex2DLayered<float>(texture, x, y, (int)layer);
}

__global__ void sample_level(float *texel, cudaTextureObject_t texture, float x, float y,
                             float level) {
    *texel = tex2DLod<float>(texture, x, y, level);
}

__global__ void exchange(float *old, cudaSurfaceObject_t surface, float x, float y, float value) {
    *old = surf2Dread<float>(surface, (int)x * sizeof(float), (int)y);
    surf2Dwrite(value, surface, (int)x * sizeof(float), (int)y);
}
}
