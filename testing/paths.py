"""The kinds of batch that tests run on."""

import contextlib
import os
import warnings
from dataclasses import dataclass

import numpy as np
import torch

import vecprep
from testing.gpu.interpreter import checked_accesses
from vecprep._arrays.tree import map_leaves


def forget_failed_trials():
    """A kernel that fails its trial warns once, and every test that meets it must fail."""
    from vecprep._ops.triton import launch

    launch._reported.clear()
    for key in [key for key, passed in launch._verdicts.items() if not passed]:
        del launch._verdicts[key]


@dataclass(frozen=True)
class Path:
    name: str
    device: str | None

    def __str__(self):
        return self.name

    @contextlib.contextmanager
    def active(self):
        with contextlib.ExitStack() as stack:
            if self.name in ("device", "fused"):
                stack.enter_context(vecprep.use_device_path(fused=self.name == "fused"))
            # Or the torch path would pass the tests in the kernels' place.
            warnings.filterwarnings("error", "vecprep's fused kernel")
            if self is KERNELS:
                forget_failed_trials()
            with self.watched():
                yield

    def watched(self):
        return checked_accesses() if self.name == "fused" else contextlib.nullcontext()

    def put(self, batch, dtype=None):
        """Copy arrays or lists, nested or not, to this path."""

        def convert(_, leaf):
            array = np.array(leaf, dtype=dtype)
            return array if self.device is None else torch.from_numpy(array).to(self.device)

        return map_leaves(convert, batch)

    def get(self, batch):
        """Check that a result came back as this kind, and return it as arrays."""

        def convert(_, leaf):
            if self.device is None:
                assert isinstance(leaf, np.ndarray | np.generic)
                return leaf
            assert isinstance(leaf, torch.Tensor)
            assert leaf.device.type == self.device
            return leaf.numpy(force=True)

        return map_leaves(convert, batch)


TENSORS = Path("tensor", "cpu")
PATHS = [Path("numpy", None), TENSORS, Path("device", "cpu")]
if torch.cuda.is_available():
    PATHS.append(Path("cuda", "cuda"))
    FUSED = []  # CUDA tensors take the kernels by themselves
else:
    os.environ["TRITON_INTERPRET"] = "1"
    FUSED = [Path("fused", "cpu")]
KERNELS = [*PATHS, *FUSED][-1]
