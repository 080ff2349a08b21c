"""pynvml, nvitop and nvidia-smi, on two CPU devices of which the first has a quota of 256 MiB."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time

import nvitop
import pynvml as nvml
from cases import case, main, passes_in_child, raising, saying
from cuda.bindings import driver

MIB = 1 << 20

SPIN = b"""
.version 8.0
.target sm_80
.address_size 64
.entry spin() {
    .reg .u32 turns;
    .reg .pred more;
    mov.u32 turns, 0;
again:
    add.u32 turns, turns, 1;
    setp.lt.u32 more, turns, 10000;
    @more bra again;
}\0"""


def cuda(function, *arguments):
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, (function, status)
    return results[0] if results else None


def hold(mebibytes):
    cuda(driver.cuInit, 0)
    cuda(driver.cuCtxSetCurrent, cuda(driver.cuDevicePrimaryCtxRetain, 0))
    cuda(driver.cuMemAlloc, mebibytes * MIB)


def gpu(index):
    nvml.nvmlInit()
    return nvml.nvmlDeviceGetHandleByIndex(index)


def eventually(condition):
    """Earlier cases' workers take a moment to end."""
    deadline = time.monotonic() + 60
    while not condition():
        time.sleep(0.01)
        assert time.monotonic() < deadline


def processes(index):
    running = nvml.nvmlDeviceGetComputeRunningProcesses(gpu(index))
    return {each.pid: each.usedGpuMemory // MIB for each in running}


def smi(*arguments):
    return subprocess.check_output(["nvidia-smi", *arguments], text=True)


@case
def devices_are_cudas_and_none_is_hidden():
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    second = gpu(1)
    assert nvml.nvmlDeviceGetCount() == 2
    cuda(driver.cuInit, 0)
    uuid = nvml.nvmlDeviceGetUUID(second)
    assert uuid.replace("-", "") == "GPU" + cuda(driver.cuDeviceGetUuid, 0).bytes.hex()
    bus_id = cuda(driver.cuDeviceGetPCIBusId, 13, 0).rstrip(b"\0 ")
    for found in (
        nvml.nvmlDeviceGetHandleByUUID(uuid),
        nvml.nvmlDeviceGetHandleByPciBusId(bus_id),
    ):
        assert nvml.nvmlDeviceGetIndex(found) == 1
    rate = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE
    clock = nvml.nvmlDeviceGetClockInfo(second, nvml.NVML_CLOCK_SM)
    assert clock * 1000 == cuda(driver.cuDeviceGetAttribute, rate, 0)


@case
def a_forked_child_can_use_both_cuda_and_nvml():
    def child():
        hold(8)
        assert processes(0)[os.getpid()] == 8

    first = gpu(0)
    assert passes_in_child(child)
    assert nvml.nvmlDeviceGetMemoryInfo(first).total == 256 * MIB


@case
def memory_is_the_quota_and_processes_are_this_tenants():
    hold(32)
    eventually(lambda: processes(0) == {os.getpid(): 32})
    assert processes(1) == {}
    for version in None, nvml.nvmlMemory_v2:
        memory = nvml.nvmlDeviceGetMemoryInfo(gpu(0), version)
        assert (memory.total, memory.used, memory.free) == (
            256 * MIB,
            32 * MIB,
            224 * MIB,
        )
    assert nvml.nvmlDeviceGetMemoryInfo(gpu(1)).total == 4096 * MIB


@case
def another_tenant_of_the_node_is_not_shown():
    margay = os.path.realpath(shutil.which("nvidia-smi"))
    holder = "from monitors import *; hold(64); print(os.getpid(), flush=True); sys.stdin.read()"
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/node"

        def run_as(name, *command):
            return [margay, "run", "--node", socket, "--name", name, "--", *command]

        def shown(name, query):
            command = run_as(name, "nvidia-smi", query, "--format=csv,noheader,nounits")
            return subprocess.check_output(command, text=True)

        node = subprocess.Popen([margay, "node", "--gpu=cpu", "--socket", socket])
        try:
            eventually(lambda: os.path.exists(socket))
            command = run_as("alice", sys.executable, "-Bc", holder)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen(
                command, cwd=os.path.dirname(__file__), **pipes
            ) as alice:
                assert int(alice.stdout.readline())
                assert shown("bob", "--query-compute-apps=pid") == ""
                assert (
                    shown("bob", "--query-gpu=memory.used,memory.reserved") == "0, 64\n"
                )
        finally:
            node.terminate()
            node.wait()


@case
def kernels_show_as_utilization():
    hold(1)
    spin = cuda(
        driver.cuModuleGetFunction, cuda(driver.cuModuleLoadData, SPIN), b"spin"
    )

    def is_busy():
        cuda(driver.cuLaunchKernel, spin, 256, 1, 1, 32, 1, 1, 0, 0, 0, 0)
        rates = nvml.nvmlDeviceGetUtilizationRates(gpu(0))
        if "UNMEASURED" in os.environ:
            return rates.gpu > 0
        try:
            samples = nvml.nvmlDeviceGetProcessUtilization(gpu(0), 0)
        except nvml.NVMLError_NotFound:
            return False
        return rates.gpu > 0 and any(
            it.pid == os.getpid() and it.smUtil for it in samples
        )

    eventually(is_busy)
    assert nvml.nvmlDeviceGetUtilizationRates(gpu(1)).gpu == 0


@case
def mistakes_get_nvmls_codes():
    with raising(nvml.NVMLError_InvalidArgument):
        gpu(2)
    with raising(nvml.NVMLError_NotFound):
        nvml.nvmlDeviceGetHandleByUUID("GPU-" + "0" * 36)
    with raising(nvml.NVMLError_NotSupported):
        nvml.nvmlDeviceGetFanSpeed(nvml.nvmlDeviceGetHandleByIndex(0))
    with (
        saying("nvmlDeviceSetComputeMode is not"),
        raising(nvml.NVMLError_NotSupported),
    ):
        nvml.nvmlDeviceSetComputeMode(nvml.nvmlDeviceGetHandleByIndex(0), 0)
    nvml.nvmlShutdown()
    with raising(nvml.NVMLError_Uninitialized):
        nvml.nvmlDeviceGetCount()


@case
def nvitop_shows_this_process_and_nothing_is_refused():
    hold(16)
    assert nvitop.Device(0).processes()[os.getpid()].gpu_memory() == 16 * MIB
    command = [sys.executable, "-m", "nvitop", "--once", "--ascii"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(rf"{os.getpid()} +C .* 16.00MiB", shown.stdout), shown.stdout
    assert "256.0MiB" in shown.stdout and not shown.stderr, shown


@case
def smi_prints_its_table_list_and_fields():
    hold(16)
    eventually(lambda: len(processes(0)) == 1)
    uuid = nvml.nvmlDeviceGetUUID(gpu(1))
    assert smi("-L", "-i", uuid) == f"GPU 1: Margay CPU device (UUID: {uuid})\n"
    assert smi(
        "--query-gpu=index,memory.used,memory.total,fan.speed", "--format=csv"
    ) == (
        "index, memory.used [MiB], memory.total [MiB], fan.speed [%]\n"
        "0, 16 MiB, 256 MiB, [N/A]\n"
        "1, 0 MiB, 4096 MiB, [N/A]\n"
    )
    listed = smi(
        "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"
    )
    assert listed == f"{os.getpid()}, 16\n"
    every = [line.split()[0] for line in smi("--help-query-gpu").splitlines()]
    row = smi("-i0", "--query-gpu=" + ",".join(every), "--format=csv,noheader")
    assert len(row.split(", ")) == len(every)

    table = smi()
    assert {len(line) for line in table.splitlines()[1:] if line} == {91}, table
    assert re.search(r"16MiB / +256MiB", table), table
    assert re.search(
        rf"\| +0 +N/A +N/A +{os.getpid()} +C +\S*python\S* +16MiB", table
    ), table
    for bad, cure in ("--query-gpu=colour", "--help-query-gpu"), ("--id=2", "-L"):
        failed = subprocess.run(
            ["nvidia-smi", bad], capture_output=True, text=True, check=False
        )
        assert failed.returncode == 1 and cure in failed.stderr, failed


if __name__ == "__main__":
    main()
