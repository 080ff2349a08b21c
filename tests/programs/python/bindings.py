"""A program on cuda.bindings.driver, which finds every function through cuGetProcAddress."""

import ctypes
import threading
import unittest
from array import array
from pathlib import Path

from cuda.bindings import driver

COUNT = 50_000
SIZE = 4 * COUNT
HEADER = Path(__file__).parent.parent / "driver/common_ptx.h"
PTX = HEADER.read_bytes().split(b'R"(')[1].split(b')"')[0] + b"\0"
AFFINE_TYPES = (ctypes.c_void_p,) * 2 + (ctypes.c_uint32,) * 3


def check(outcome):
    """Returns a call's results, which follow its status."""
    status, *results = outcome
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return results[0] if len(results) == 1 else results


def words_at(address):
    return (ctypes.c_uint32 * COUNT).from_address(int(address))


class Bindings(unittest.TestCase):
    def setUp(self):
        check(driver.cuInit(0))
        self.device = check(driver.cuDeviceGet(0))
        self.context = check(driver.cuCtxCreate(None, 0, self.device))
        self.addCleanup(lambda: check(driver.cuCtxDestroy(self.context)))
        module = check(driver.cuModuleLoadData(PTX))
        self.affine = check(driver.cuModuleGetFunction(module, b"affine"))
        self.stream = check(driver.cuStreamCreate(0))

    def scale(self, memory, factor, addend, stream=None, function=None):
        arguments = ((int(memory), int(memory), COUNT, factor, addend), AFFINE_TYPES)
        shape = (-(-COUNT // 256), 1, 1, 256, 1, 1, 0)
        function, stream = function or self.affine, stream or self.stream
        check(driver.cuLaunchKernel(function, *shape, stream, arguments, 0))

    def counting(self):
        memory = check(driver.cuMemAlloc(SIZE))
        check(driver.cuMemcpyHtoD(memory, array("I", range(COUNT)), SIZE))
        return memory

    def assert_scaled(self, memory, factor, addend):
        seen = array("I", bytes(SIZE))
        check(driver.cuMemcpyDtoH(seen, memory, SIZE))
        self.assertTrue(seen == array("I", (i * factor + addend for i in range(COUNT))))

    def test_device(self):
        name = check(driver.cuDeviceGetName(64, self.device))
        warp_size = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_WARP_SIZE
        self.assertNotEqual(name[0], 0)
        self.assertEqual(check(driver.cuDeviceGetAttribute(warp_size, self.device)), 32)
        self.assertEqual(int(check(driver.cuCtxGetDevice())), int(self.device))

    def test_timed_kernel(self):
        memory = self.counting()
        start, end = (check(driver.cuEventCreate(0)) for _ in range(2))
        check(driver.cuEventRecord(start, self.stream))
        self.scale(memory, 3, 1)
        check(driver.cuEventRecord(end, self.stream))
        check(driver.cuEventSynchronize(end))
        self.assertGreater(check(driver.cuEventElapsedTime(start, end)), 0)
        self.assert_scaled(memory, 3, 1)

    def test_pinned_and_managed_memory(self):
        pinned = check(driver.cuMemHostAlloc(SIZE, 0))
        managed = check(driver.cuMemAllocManaged(SIZE, 1))
        words_at(pinned)[:] = range(COUNT)
        check(driver.cuMemcpyHtoDAsync(managed, pinned, SIZE, self.stream))
        self.scale(managed, 2, 5)
        check(driver.cuStreamSynchronize(self.stream))
        self.assertEqual(words_at(managed)[COUNT - 1], 2 * (COUNT - 1) + 5)

    def test_library_and_pool(self):
        library = check(driver.cuLibraryLoadData(PTX, [], [], 0, [], [], 0))
        kernel = check(driver.cuLibraryGetKernel(library, b"affine"))
        memory = check(driver.cuMemAllocAsync(SIZE, self.stream))
        check(driver.cuMemcpyDtoDAsync(memory, self.counting(), SIZE, self.stream))
        self.scale(memory, 4, 2, function=check(driver.cuKernelGetFunction(kernel)))
        self.assert_scaled(memory, 4, 2)
        check(driver.cuMemFreeAsync(memory, self.stream))

    def test_graph(self):
        memory = self.counting()
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        check(driver.cuStreamBeginCapture(self.stream, mode))
        self.scale(memory, 2, 1)
        graph = check(driver.cuStreamEndCapture(self.stream))
        executable = check(driver.cuGraphInstantiate(graph, 0))
        for _ in range(3):
            check(driver.cuGraphLaunch(executable, self.stream))
        self.assert_scaled(memory, 8, 7)

    def test_callback_into_python(self):
        seen = []
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(seen.append)
        function = driver.CUhostFn(_ptr=ctypes.addressof(callback))
        check(driver.cuLaunchHostFunc(self.stream, function, 42))
        check(driver.cuStreamSynchronize(self.stream))
        self.assertEqual(seen, [42])

    def test_threads(self):
        def work(memory, factor):
            check(driver.cuCtxSetCurrent(self.context))
            self.scale(memory, factor, 0, stream=check(driver.cuStreamCreate(0)))

        jobs = [(self.counting(), factor) for factor in range(2, 6)]
        threads = [threading.Thread(target=work, args=job) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        for memory, factor in jobs:
            self.assert_scaled(memory, factor, 0)

    def test_error(self):
        status, _ = driver.cuMemAlloc(1 << 45)
        name = check(driver.cuGetErrorName(status))
        self.assertEqual(name, b"CUDA_ERROR_OUT_OF_MEMORY")


if __name__ == "__main__":
    unittest.main()
