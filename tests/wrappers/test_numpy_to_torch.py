import copy
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from gymnasium.vector import AutoresetMode, VectorWrapper

from testing.gpu.watching import name_of, tensors_in, torch_operations
from testing.scripted_env import BOX, MODES, run, scripted
from vecprep.wrappers import FrameStack, NormalizeObservation, NumpyToTorch
from vecprep.wrappers._numpy_to_torch import _upload

SPACE = Dict(image=Box(0, 255, (3, 3), np.uint8), rest=Tuple([BOX, Discrete(5)]), name=Text(3))
DEVICES = [None, *(["cuda"] if torch.cuda.is_available() else [])]


class Informing(VectorWrapper):
    def step(self, actions):
        assert type(actions) is np.ndarray
        *results, info = self.env.step(actions)
        own = {"lives": np.arange(3)[::-1], "log": {"loss": 0.5, "tag": "a", "none": None}}
        return *results, {**info, **own}


def assert_converted(found, expected, device):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple) or getattr(expected, "dtype", None) == "O":
        for own, other in zip(found, expected, strict=True):
            assert_converted(own, other, device)
    elif expected is None or isinstance(expected, str):
        assert found == expected
    else:
        assert found.device.type == (device or "cpu")
        np.testing.assert_array_equal(found.cpu().numpy(), expected, strict=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_all_numbers_become_tensors_in_memory_of_their_own(mode, device):
    envs = NumpyToTorch(Informing(scripted([1, 2, 3], mode, SPACE, copy=False)), device)
    bare = Informing(scripted([1, 2, 3], mode, SPACE))
    found = run(envs, 5, torch.tensor, lambda x: torch.tensor(x, device=device))
    assert_converted(found, run(bare, 5), device)
    mask = np.array([True, False, True])
    found = envs.reset(env_ids=torch.tensor([0, 2], device=device))
    assert_converted(found, bare.reset(options={"reset_mask": mask}), device)
    actions = np.zeros(3, int)
    assert_converted(copy.deepcopy(envs).step(actions), bare.step(actions), device)
    assert (envs.device, envs.observation_space) == (device, bare.observation_space)


def test_the_wrappers_outside_it_get_final_observations():
    def stack(envs):
        return NormalizeObservation(FrameStack(envs, 2))

    found = run(stack(NumpyToTorch(scripted([1, 2], AutoresetMode.SAME_STEP))), 3)
    assert_converted(found, run(stack(scripted([1, 2], AutoresetMode.SAME_STEP)), 3), None)


def test_a_step_goes_to_a_device_in_one_copy_of_bytes():
    envs = NumpyToTorch(Informing(scripted([1, 2, 3], AutoresetMode.SAME_STEP, SPACE)), "meta")
    envs.reset()
    copies = []

    def note(operation, args, kwargs):
        result = operation(*args, **kwargs)
        if {x.device.type for x in tensors_in((args, result))} == {"cpu", "meta"}:
            copies.append((name_of(operation), result.dtype))
        return result

    with torch_operations(note):
        observations, *_, info = envs.step(np.zeros(3, int))
    assert copies == [("_to_copy", torch.uint8)]
    for image in observations["image"], info["final_obs"][0]["image"]:
        assert (image.is_meta, image.dtype, image.shape[-2:]) == (True, torch.uint8, (3, 3))


def test_the_bytes_are_unpacked_rightly_and_each_to_its_own_memory():
    arrays = [np.ones(3, bool), np.arange(6.0).reshape(2, 3).T, np.array(7), np.zeros((2, 0), "f4")]
    tensors = _upload(arrays, torch.device("cpu"))
    assert_converted(tensors, arrays, None)
    assert [x.untyped_storage().nbytes() for x in tensors] == [x.nbytes for x in arrays]


def test_the_copy_to_a_gpu_is_from_pinned_memory():
    envs = NumpyToTorch(scripted([2]), "cuda")
    with mock.patch("torch.empty", side_effect=MemoryError) as empty, pytest.raises(MemoryError):
        envs.reset()
    assert empty.call_args.kwargs["pin_memory"]


def test_a_device_that_torch_does_not_know():
    with pytest.raises(ValueError, match="device must be one of torch's"):
        NumpyToTorch(scripted([2]), "gpu")
