"""The checks of kernels, and their first-use trial, catch kernels that are wrong on purpose."""

import os
import subprocess
import sys

import pytest
import torch

import vecprep
from testing.gpu.interpreter import checked_accesses
from testing.gpu.watching import count, recording
from testing.paths import KERNELS  # before Triton, which reads the environment when imported

# isort: split
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError
from triton.runtime.interpreter import InterpretedFunction

from vecprep._ops import implementation_for
from vecprep._ops.triton.launch import Launcher, trusted


@triton.jit
def add_one(source, target, shift, BARRIER: tl.constexpr):
    index = tl.program_id(0) * 4 + tl.arange(0, 4)
    values = tl.load(source + index + shift)
    if BARRIER:
        tl.debug_barrier()
    tl.store(target + index, values + 1)


def interpreted(source, target, shift=0, barrier=False):
    with checked_accesses():
        Launcher(InterpretedFunction(add_one.fn), 2, (shift, barrier))(source, target)


def test_a_sound_kernel_passes():
    values = torch.zeros(8)
    interpreted(torch.ones(8), values)
    interpreted(values, values, barrier=True)
    assert values.tolist() == [3] * 8


def test_faults_that_a_gpu_could_show_are_caught():
    values = torch.zeros(12)
    with pytest.raises(InterpreterError, match="reads out of bounds"):
        interpreted(values[:8], torch.zeros(8), shift=1)
    with pytest.raises(InterpreterError, match="writes out of bounds"):
        interpreted(values, torch.zeros(7))
    with pytest.raises(RuntimeError, match="one program touches what another writes"):
        interpreted(values, values, shift=1, barrier=True)
    with pytest.raises(RuntimeError, match="debug_barrier"):
        interpreted(values, values)


def test_counting_sees_kernels_operations_and_temporaries():
    def call(source=torch.zeros(2, 4)):  # noqa: B008
        target = torch.empty(8)
        Launcher(add_one, 2, (0, False))((source * 2).view(8), target)
        return target

    assert count(call) == (["mul", "add_one"], 2)


def test_a_replay_repeats_the_devices_work_and_not_the_hosts():
    values, calls, steps = torch.zeros(8), [], []
    with recording(steps):
        calls.append(1)
        Launcher(InterpretedFunction(add_one.fn), 2, (0, True))(values, values)
        result = values * len(calls)
        with pytest.raises(RuntimeError, match="could not capture"):
            values[0].item()
    for step in steps * 3:
        step()
    assert result.tolist() == [3] * 8


@pytest.mark.slow
def test_a_direct_launch_is_tritons_own():
    command, env = [sys.executable, "-m", "tests.gpu.direct_launch"], {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def doubled(x, name, kernel):
    def trial():
        return [doubled(torch.arange(4.0), name, kernel)]

    return kernel(x) if trusted(name, x.device, x.dtype, trial) else x * 2


def test_a_kernel_that_is_wrong_or_fails_to_build_is_replaced_with_one_warning(monkeypatch):
    monkeypatch.setattr("vecprep._ops.triton.launch._reported", set())

    def unbuildable(x):
        raise OSError("no C compiler")

    for name, kernel, cause in [
        ("tripling", lambda x: x * 3, "tripling disagrees"),
        ("unbuildable", unbuildable, "unbuildable failed to build.*no C compiler"),
    ]:
        with pytest.warns(RuntimeWarning, match=cause) as caught:
            results = [doubled(torch.ones(1, dtype=t), name, kernel) for t in (int, float, float)]
        assert (len(caught), results) == (1, [2, 2, 2])


def test_a_first_use_cannot_be_captured():
    with recording([]), pytest.raises(RuntimeError, match="once before the capture"):
        trusted("something new", torch.device("cpu"), None, list)


def test_who_takes_the_kernels(monkeypatch):
    def picked(*values):
        return implementation_for(*values).__name__.rpartition(".")[2]

    x, learned = torch.ones(2, device=KERNELS.device), torch.ones(2, requires_grad=True)
    assert picked(x.cpu(), x.numpy(force=True), None) == "numba"
    with vecprep.use_device_path(fused=True):
        assert picked(x, x.numpy(force=True), None) == "triton"
        assert picked(x, learned) == picked(x.to("meta")) == "torch"
        monkeypatch.setenv("VECPREP_FUSED", "0")
        assert picked(x) == "torch"
