from collections.abc import Mapping
from typing import Any, assert_type

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray

from vecprep.augment import Compose, Crop, Intensity, Layout, Param, Transform, contact_sheet
from vecprep.wrappers import AugmentObservation


class Darken(Transform):
    def parameters(self, image: Layout) -> list[Param]:
        assert_type(image.height, int)
        return [Param("factor", 0.5, 1.0)]

    def transform_torch(
        self, images: torch.Tensor, params: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        return images * params["factor"]


def uses(array: NDArray[np.uint8], tensor: torch.Tensor, envs: gym.vector.VectorEnv) -> None:
    both = Compose(Crop(4, fill="edge"), Darken(), np.fliplr, Intensity(0.1))
    assert_type(both(array), NDArray[np.uint8])
    assert_type(both(tensor, out=tensor), torch.Tensor)
    assert_type(both({"rgb": tensor}, keys="rgb"), dict[str, torch.Tensor])
    assert_type(both.sample(array), dict[str, Any])
    assert_type(both.apply(tensor, both.sample(array)), torch.Tensor)
    assert_type(both.center(array), NDArray[np.uint8])
    assert_type(contact_sheet(tensor, both), NDArray[np.uint8])
    assert_type(AugmentObservation(envs, np.fliplr, redraw="episode").enabled, bool)

    Crop(fill="reflect")  # type: ignore[arg-type]
    Crop(padding=4)  # type: ignore[call-arg]
    Param("factor", 0, 1, "float")  # type: ignore[arg-type]
    Compose([Crop()])  # type: ignore[arg-type]
    both("frames")  # type: ignore[type-var]
    AugmentObservation(envs, both, redraw="never")  # type: ignore[arg-type]
