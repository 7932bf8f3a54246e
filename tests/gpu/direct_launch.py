"""Require that a `Launcher` hands the compiled code what Triton's own launch does.

It runs in a process of its own, with the interpreter off and only the driver left out.
"""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from vecprep._ops.triton.launch import Launcher

STREAM, launches = 77, []


@triton.jit(do_not_specialize=["count"])
def copy(sources, nothing, targets, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    for index in tl.static_range(len(sources)):
        tl.store(targets[index] + at, tl.load(sources[index] + at, at < count), at < count)


def load(code):
    def run(*args):
        launches.append((args[:6], args[9:]))  # the others are for a profiler

    vars(code).update(run=run, _run=run, function=id(code))


CompiledKernel._init_handles = load
torch.Tensor.get_device = torch.cuda.current_device = lambda *_: 0
torch._C._cuda_getCurrentRawStream = lambda device: STREAM
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: STREAM,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
a, b, *targets = torch.zeros(4, 64)
launcher = Launcher(copy, (3, 2), (5, 16), warps=8)
for first in a, a, a[1:], a.int(), a:
    tensors = (first, b), None, tuple(targets)
    launcher(*tensors)
    copy[3, 2](*tensors, 5, 16, num_warps=8, enable_fp_fusion=True)
    assert launches[-2] == launches[-1], launches
assert len(launches) == 10
assert len({head[4] for head, _ in launches}) == 3  # for each alignment and dtype, its own code
