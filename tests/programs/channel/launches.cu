// Launches one kernel in the way that the first argument names, and prints each call's result.
#include <cstdio>
#include <cstring>

struct Table {
    unsigned short entries[1001];
};

extern "C" __global__ void mixed(char a, double b, short c, Table d, int *e) {
    *e = a + b + c + d.entries[c];
}

static void launch() {
    Table table;
    for (int i = 0; i < 1001; i++) table.entries[i] = i * 61;
    mixed<<<dim3(2, 3, 4), dim3(5, 6, 7), 8>>>('m', -2.5, 0x1234, table, (int *)0x1122334455667788);
    printf("%d ", cudaGetLastError());
}

static void launch_with_attributes() {
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeClusterDimension;
    attributes[0].val.clusterDim = {2, 3, 4};
    attributes[1].id = cudaLaunchAttributeCooperative;
    attributes[1].val.cooperative = 1;
    cudaLaunchConfig_t config = {dim3(2, 3, 4), dim3(1), 0, nullptr, attributes, 2};
    printf("%d ", cudaLaunchKernelEx(&config, mixed, 'm', 0.0, (short)0, Table{}, (int *)nullptr));
}

int main(int, char **argv) {
    if (!strcmp(argv[1], "attributes")) {
        launch_with_attributes();
    } else {
        launch();
        launch();
    }
    for (int wait = 0; wait < 2; wait++) printf("%d ", cudaDeviceSynchronize());
}
