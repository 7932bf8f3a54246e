from types import SimpleNamespace

import numpy as np
import pytest
import torch

from testing.gpu.watching import name_of, torch_operations
from vecprep._arrays import backend
from vecprep._arrays.checks import check_numbers, check_one_device


def moves(value, device, dtype=None):
    """Return what `to_tensor` asks of a device that this machine lacks, and what it sends there."""
    seen = []

    def note(operation, args, kwargs):
        if name_of(operation) == "_to_copy" and kwargs.get("device", args[0].device).type != "cpu":
            seen.append((args[0].dtype, kwargs.get("non_blocking", False)))
            return args[0].clone()
        if kwargs.pop("pin_memory", False):
            seen.append("pinned")
        return operation(*args, **kwargs)

    with torch_operations(note):
        backend.to_tensor(value, device, dtype)
    return seen


def test_host_data_are_cast_before_they_move(monkeypatch):
    assert moves(np.zeros(2), "meta", torch.float16) == [(torch.float16, False)]
    monkeypatch.setattr(backend, "has_float64", lambda device: False)
    assert moves(np.zeros(2), "meta") == [(torch.float32, False)]


def test_a_copy_to_a_gpu_does_not_wait_and_cannot_be_captured(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    assert moves(np.zeros(2, np.uint8), "cuda:0") == ["pinned", (torch.uint8, True)]
    monkeypatch.setattr(backend, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match=r"cannot be captured.*on cuda:0"):
        moves(np.zeros(2), "cuda:0")


def test_two_devices_are_both_named(monkeypatch):
    monkeypatch.setattr("vecprep._arrays.checks.is_tensor", lambda x: hasattr(x, "is_cpu"))
    first, second = (SimpleNamespace(is_cpu=False, device=f"cuda:{i}") for i in range(2))
    check_one_device({"obs": first, "mask": torch.ones(1), "flags": np.ones(1), "out": first})
    with pytest.raises(ValueError, match="obs is on cuda:0, but mask is on cuda:1"):
        check_one_device({"obs": first, "mask": second})


@pytest.mark.filterwarnings("error")
def test_a_mask_that_would_be_forgotten_is_refused():
    check_numbers("rewards", np.ma.array([1, 2]))
    with pytest.raises(TypeError, match="rewards is a masked array"):
        check_numbers("rewards", np.ma.array([1, 2], mask=[0, 1]))
