"""PyTorch workloads for the GPU kit.

workloads.py run NAME DEVICE FILE      saves a workload's results and time
workloads.py compare NATIVE MARGAY     compares two such files

On the device `cpu` the workloads are tiny, and only try this script.
"""

import os
import statistics
import sys
import time

import torch
from torch import nn
from torch.nn import functional

SKIPPED = 77
AIM = 0.97


class Residual(nn.Module):
    """A bottleneck block of ResNet-50."""

    def __init__(self, inputs, width, stride):
        super().__init__()
        self.path = nn.Sequential(
            *convolution(inputs, width, 1),
            nn.ReLU(),
            *convolution(width, width, 3, stride),
            nn.ReLU(),
            *convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity()
        if inputs != 4 * width:
            self.shortcut = nn.Sequential(*convolution(inputs, 4 * width, 1, stride))

    def forward(self, x):
        return (self.path(x) + self.shortcut(x)).relu()


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(
        inputs, outputs, size, stride, size // 2, bias=False
    ), nn.BatchNorm2d(outputs)


def resnet(device, tiny):
    """One training step of ResNet-50, on a batch that comes from pinned memory."""
    base, batch, size = (4, 2, 64) if tiny else (64, 64, 224)
    layers, inputs = (
        [*convolution(3, base, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
        base,
    )
    for stage, count in enumerate((3, 4, 6, 3)):
        for index in range(count):
            layers.append(
                Residual(inputs, base << stage, 2 if stage and not index else 1)
            )
            inputs = 4 * base << stage
    layers += [nn.AvgPool2d(size // 32), nn.Flatten(), nn.Linear(inputs, 1000)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    images = torch.randn(batch, 3, size, size, pin_memory=not tiny)
    labels = torch.randint(1000, (batch,)).to(device)

    def step():
        optimizer.zero_grad()
        loss = functional.cross_entropy(
            model(images.to(device, non_blocking=True)), labels
        )
        loss.backward()
        optimizer.step()
        return loss, model[0].weight

    return step


class Block(nn.Module):
    """A transformer's layer. A cache holds the keys and values of earlier tokens."""

    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x, cache=None):
        query, *pair = self.project(x).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        if cache:
            pair = [torch.cat(both, 2) for both in zip(cache, pair)]
        attended = functional.scaled_dot_product_attention(
            query, *pair, is_causal=not cache
        )
        if cache is not None:
            cache[:] = pair
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(x)


def blocks(device, tiny):
    width, depth = (32, 1) if tiny else (512, 6)
    return nn.Sequential(*(Block(width) for _ in range(depth))).to(device), width


def generation(device, tiny):
    """Greedy generation, in which the host waits for each token."""
    model, width = blocks(device, tiny)
    embed, choose = (
        nn.Embedding(8192, width).to(device),
        nn.Linear(width, 8192).to(device),
    )

    @torch.no_grad()
    def step():
        tokens, caches = list(range(16)), [[] for _ in model]
        fresh = tokens[:]
        for _ in range(4 if tiny else 64):
            x = embed(torch.tensor([fresh], device=device))
            for block, cache in zip(model, caches):
                x = block(x, cache)
            scores = choose(x[0, -1])
            fresh = [scores.argmax().item()]
            tokens += fresh
        return torch.tensor(tokens), scores

    return step


def graph(device, tiny):
    """A captured forward pass, replayed with its own output as input."""
    if tiny:
        print("skipping: a CUDA graph needs a GPU")
        sys.exit(SKIPPED)
    model, width = blocks(device, tiny)
    x, captured = torch.randn(8, 128, width).to(device), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(captured):
            x.copy_(model(x).tanh())

    def step():
        for _ in range(20):
            captured.replay()
        return (x,)

    return step


def compiled(device, tiny):
    """Forward and backward passes through torch.compile."""
    model, width = blocks(device, tiny)
    # Otherwise Inductor chooses kernels by timing them, and two runs may choose differently.
    torch._inductor.config.deterministic = True
    fast = torch.compile(model, backend="aot_eager" if tiny else "inductor")
    x = torch.randn(32, 8 if tiny else 256, width).to(device)

    def step():
        model.zero_grad()
        loss = fast(x).square().mean()
        loss.backward()
        return loss, model[0].mix.weight.grad

    return step


def run(name, device, path):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    tiny = device == "cpu"
    workloads = {each.__name__: each for each in (resnet, generation, graph, compiled)}
    step, times = workloads[name](device, tiny), []
    warm_up, timed = (1, 2) if tiny else (5, 30)
    for _ in range(warm_up + timed):
        start = time.perf_counter()
        results = step()
        getattr(torch, device).synchronize()
        times.append(time.perf_counter() - start)
    results = [each.detach().cpu() for each in results]
    assert all(each.isfinite().all() for each in results)
    torch.save((results, statistics.median(times[warm_up:])), path)


def compare(*paths):
    (expected, native), (actual, margay) = map(torch.load, paths)
    print(
        f"finding: a step takes {native * 1e3:.2f} ms natively and {margay * 1e3:.2f} ms through"
        f" Margay: {native / margay:.1%} of native speed, where the aim is {AIM:.0%}"
    )
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not torch.equal(ours, theirs):
            sys.exit(
                f"result {index} differs, by up to {(ours - theirs).abs().max():g}"
            )


if __name__ == "__main__":
    {"run": run, "compare": compare}[sys.argv[1]](*sys.argv[2:])
