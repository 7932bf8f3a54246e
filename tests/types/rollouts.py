from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vecprep.replay import PhasicBuffer, flatten_rollout, unflatten_rollout

array, tensor = np.zeros((3, 2)), torch.zeros(3, 2)
assert_type(flatten_rollout(array), NDArray[Any])
assert_type(flatten_rollout({"a": tensor}), dict[str, Tensor])
assert_type(unflatten_rollout(tensor, 3, 1), Tensor)
assert_type(PhasicBuffer(device="cpu").add({"a": array}, tensor), bool)

PhasicBuffer().add("frames", array)  # type: ignore[arg-type]
PhasicBuffer(device=2.5)  # type: ignore[arg-type]
