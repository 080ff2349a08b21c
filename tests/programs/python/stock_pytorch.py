"""PyTorch's stock wheel, on two CPU devices."""

import ctypes
import os
import re
import warnings
from pathlib import Path

import torch
from cases import case, main, passes_in_child, raising, saying
from torch.utils.data import DataLoader, TensorDataset

# These of NVIDIA's libraries need no driver, and work in a guest as they are.
KEPT = ("libnvrtc", "libnvJitLink")


def round_trip(tensor, device="cuda"):
    assert torch.equal(tensor.to(device).cpu(), tensor)


@case
def every_symbol_resolves_in_margays_libraries():
    for library in (Path(torch.__file__).parent / "lib").glob("lib*.so"):
        ctypes.CDLL(library, os.RTLD_NOW)
    mapped = Path("/proc/self/maps").read_text()
    theirs = set(re.findall(r"/nvidia/\w+/lib/(\S+)", mapped))
    assert all(name.startswith(KEPT) for name in theirs), theirs
    assert "/lib/margay/libcudnn.so.9" in mapped


@case
def devices_are_listed():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == 2
    for index in range(2):
        device = torch.cuda.get_device_properties(index)
        assert (device.name, device.major) == ("Margay CPU device", 8)
        assert torch.cuda.mem_get_info(index)[1] == device.total_memory


@case
def counting_devices_leaves_cuda_usable_in_a_child():
    assert torch.cuda._device_count_nvml() == 2
    assert passes_in_child(lambda: round_trip(torch.arange(8)))


@case
def visible_devices_are_those_named():
    uuids = torch.cuda._raw_device_uuid_nvml()
    os.environ["CUDA_VISIBLE_DEVICES"] = uuids[1]
    assert torch.cuda.device_count() == 1
    assert f"GPU-{torch.cuda.get_device_properties(0).uuid}" == uuids[1]


@case
def tensors_come_back_intact():
    for dtype in (
        torch.uint8,
        torch.int64,
        torch.bfloat16,
        torch.float32,
        torch.complex128,
    ):
        for count in (0, 1, 1000, 1_000_003):
            round_trip(torch.randint(100, (count,)).to(dtype))
    tensor = torch.randn(100, 100)
    assert torch.equal(tensor.to("cuda:0").clone().to("cuda:1").cpu(), tensor)


@case
def pinned_tensors_come_back_intact_on_a_stream():
    tensor = torch.randn(4_000_000).pin_memory()
    back = torch.empty(tensor.shape, pin_memory=True)
    assert tensor.is_pinned() and back.is_pinned()
    with torch.cuda.stream(torch.cuda.Stream()):
        back.copy_(tensor.to("cuda", non_blocking=True), non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
    assert torch.equal(back, tensor)


@case
def forked_workers_feed_the_device():
    data = torch.randn(256, 3, 32, 32)
    round_trip(data)
    loader = DataLoader(
        TensorDataset(data),
        16,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
    )
    for _ in range(2):
        batches = [batch.to("cuda", non_blocking=True) for (batch,) in loader]
        assert torch.equal(torch.cat([batch.cpu() for batch in batches]), data)


def small_integers(*shape, dtype=torch.float32):
    """Their products are exact in every format."""
    return torch.randint(-2, 3, shape).to(dtype)


@case
def mm_gives_the_product():
    for dtype in (
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
        torch.complex64,
    ):
        a, b = small_integers(33, 48, dtype=dtype), small_integers(17, 48, dtype=dtype)
        assert torch.equal(
            torch.mm(a.cuda(), b.cuda().t()).cpu(), torch.mm(a, b.t())
        ), dtype
    a, b = torch.randn(300, 200), torch.randn(200, 100)
    for device in ("cuda:0", "cuda:1"):
        product = torch.mm(a.to(device), b.to(device)).cpu()
        torch.testing.assert_close(
            product, torch.mm(a.double(), b.double()).float(), atol=1e-4, rtol=0
        )


@case
def other_library_calls_give_their_results():
    a, b, vector = (
        small_integers(4, 16, 16),
        small_integers(4, 16, 16),
        small_integers(16),
    )
    for function, arguments in [
        (torch.bmm, (a, b)),
        (torch.nn.functional.linear, (a[0], b[0], vector)),
        (torch.mv, (a[0], vector)),
        (torch.dot, (vector, vector)),
        (torch.fft.rfft, (a[0],)),
    ]:
        result = function(*(each.cuda() for each in arguments)).cpu()
        torch.testing.assert_close(result, function(*arguments))


@case
def the_allocator_and_nvml_agree():
    held = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.device_memory_used() >= held.numel()
    assert str(os.getpid()) in torch.cuda.list_gpu_processes()
    with raising(torch.OutOfMemoryError):
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    round_trip(torch.arange(8))


@case
def expandable_segments_hold_tensors():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    round_trip(torch.randn(10_000_000))
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@case
def its_own_kernels_fail_with_the_documented_error():
    tensor = torch.arange(8.0).cuda()
    with saying("PTX"), raising(RuntimeError, "no kernel image"):
        tensor + 1
    assert torch.equal(tensor.cpu(), torch.arange(8.0))


@case
def nccl_is_refused_by_name():
    with saying("ncclGetUniqueId is not supported"), raising(RuntimeError):
        torch.cuda.nccl.unique_id()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*multi-threaded.*")
    main()
