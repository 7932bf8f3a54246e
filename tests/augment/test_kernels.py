"""What the fused kernels must get right beyond the contract: memory as it comes, and graphs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_array_equal

from testing.gpu import agreement
from testing.gpu.case import Case
from testing.gpu.watching import count, recording
from testing.paths import KERNELS
from testing.timing import Contest
from tests.augment.cases import MAKERS, frames, plan_of
from tests.wrappers.test_augment_observation import Still
from vecprep import augment, use_device_path
from vecprep._core import core_of
from vecprep._ops.triton.launch import deciding
from vecprep.augment import Compose, Crop, Cutout, Flip, OneOf, RandomConv, Rotate90
from vecprep.wrappers import AugmentObservation


@pytest.fixture
def kernels():
    """Skip the trials, which the contract's suite runs: these tests compare with the host."""
    with KERNELS.active(), deciding(fused=True):
        yield KERNELS


def shifted(tensor, by):
    memory = tensor.new_zeros(tensor.numel() + by)
    return memory[by:].view(tensor.shape).copy_(tensor)


TURN = pytest.param(Rotate90(), marks=pytest.mark.slow)
VIEWS = {
    "dense": lambda x: x.clone(),
    "unaligned": lambda x: shifted(x, 1),
    "of a rollout": lambda x: torch.stack([x, x], 1)[:, 1],
    "channels last": lambda x: x.movedim(-3, -1).contiguous().movedim(-1, -3),
    "every other pixel": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "stack outermost": lambda x: x.movedim(1, 0).contiguous().movedim(0, 1),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("last", [Cutout(1, 3), TURN], ids=repr)
def test_any_strides_in_the_images_and_in_out(kernels, name, last):
    images = frames(2, 2, 3, 4, 4)
    transform = Compose(Crop(1), last, seed=0)
    params = transform.sample(images)
    expected, given = transform.apply(images, params), kernels.put(images)
    result = transform.apply(VIEWS[name](given), params)
    assert_array_equal(kernels.get(result), expected)
    assert result.is_contiguous() == (name != "channels last")
    out = VIEWS[name](torch.zeros_like(given))
    assert transform.apply(given, params, out) is out
    assert_array_equal(kernels.get(out), expected)


def test_broadcast_images_and_a_stack_of_two_axes(kernels):
    transform, one = Compose(Crop(1), Flip(), seed=0), kernels.put(frames(1, 2, 3, 1, 4, 8))
    for images in (one.expand(3, -1, -1, 3, -1, -1), one.transpose(1, 2)):
        params = transform.sample(kernels.get(images))
        expected = transform.apply(kernels.get(images), params)
        assert_array_equal(kernels.get(transform.apply(images, params)), expected)


@pytest.mark.parametrize(
    ("dtype", "color"),
    [
        ("bool", 1),
        ("int8", -7),
        ("uint16", 65535),
        ("int32", -(2**31)),
        ("int64", 2**53 - 1),
        ("float64", 0.1),
    ],
)
@pytest.mark.parametrize("turn", [Flip(), TURN], ids=repr)
def test_moves_are_exact_in_every_dtype(kernels, dtype, color, turn):
    images = np.random.default_rng(0).integers(-(2**62), 2**62, (2, 4, 4, 2)).astype(dtype)
    transform = Compose(Cutout(1, 2, color=color), Crop(1), turn, seed=0)
    params = transform.sample(images)
    result = kernels.get(transform.apply(kernels.put(images), params))
    assert_array_equal(result, transform.apply(images, params), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_colours_in_other_floats_and_beside_nan(kernels, dtype):
    images = torch.from_numpy(frames(2, 3, 6, 6, dtype="f4")).to(dtype)
    images[0, 0, 3, 3] = torch.nan
    transform = Compose(Crop(1), Cutout(1, 1), augment.ColorJitter(hue=0.1), RandomConv(), seed=0)
    params = transform.sample(images.float().numpy())
    expected = torch.from_numpy(transform.apply(images.float().numpy(), params))
    result = transform.apply(images.to(kernels.device), params).cpu()
    assert result.dtype == dtype
    atol = 1e-5 + 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(result.float(), expected, rtol=0, atol=atol, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (Compose(Crop(9), Cutout(2, 6)), (2, 2, 40, 1100)),
        (Compose(Crop(9, fill="edge"), Flip()), (2, 40, 132, 9)),
        (Compose(Crop(9), Cutout(2, 6)), (2, 20, 131, 3)),
        (Compose(augment.ColorJitter(), Flip(), augment.ColorJitter(0, 0, 0, 0)), (1, 3, 46, 47)),
        (OneOf(RandomConv(1), Compose(Flip(), RandomConv(3))), (4, 3, 6, 6)),
    ],
    ids=repr,
)
def test_images_of_many_tiles_and_combinations_of_many_launches(kernels, transform, shape):
    images, transform = frames(*shape), Compose(transform, seed=1)
    params = transform.sample(images)
    result = kernels.get(transform.apply(kernels.put(images), params)).astype(int)
    levels = 1 if core_of(transform).assumes_pixel_range and "Cutout" not in repr(transform) else 0
    assert np.abs(result - transform.apply(images, params)).max() <= levels


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Crop", "Crop-edge", "Rotate90", "Compose", "OneOf"])
def test_unread_parameters_stay_in_bounds(kernels, name):
    """The fixture fails on any access outside the tensors."""
    values = [-1e9, -(2.0**24), -30, 30, 2.0**24, np.inf, np.nan]
    images = kernels.put(frames(len(values), 12, 12, 3))
    plan = plan_of(MAKERS[name](), images)
    drawn = np.float32(values)[:, None].repeat(plan.stage.columns, 1)
    if name == "OneOf":
        drawn[:3, 0] = range(3)
    assert plan.run(images, kernels.put(drawn)).shape == (len(values), *plan.result.shape)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "uint64", "float16", "bfloat16"])
def test_the_first_use_trusts_the_kernels_in_rare_dtypes(dtype):
    images = torch.ones(1, 2, 2, dtype=getattr(torch, dtype), device=KERNELS.device)
    with KERNELS.active():  # which fails on the warning
        result = Crop(1).apply(images, {"top": [0], "left": [1]})
    assert result.tolist() == [[[0, 0], [1, 1]]]


def test_draws_go_on_from_one_side_to_the_other_and_through_a_save(kernels):
    moving, staying, images = Crop(seed=0), Crop(seed=0), frames(2, 8, 8)
    for given in (kernels.put(images), images, kernels.put(images), kernels.put(images)):
        assert moving(given).tolist() == staying(images).tolist()
        assert moving.state_dict() == staying.state_dict()
        moving.load_state_dict(staying.state_dict())


def test_the_centre_and_a_nested_batch_take_few_launches():
    crop, images = Crop(0, size=4), torch.zeros(2, 3, 8, 8)
    assert count(lambda: crop({"a": images, "b": images[:, :1]}))[0] == [
        "_draw",
        *["move_rows"] * 2,
    ]
    assert len(count(lambda: crop.center(images))[0]) <= 2


def test_a_draw_on_the_host_cannot_be_captured():
    crop, images = Crop(), torch.zeros(2, 3, 8, 8)
    before = crop.state_dict()
    with use_device_path(), recording([]), pytest.raises(RuntimeError, match="CUDA graph"):
        crop(images)
    assert crop.state_dict() == before


class Ticking(Still):
    """Each env ends after its own number of steps, with no work on the host."""

    def __init__(self, device):
        images = torch.from_numpy(frames(3, 8, 8)).to(device)
        super().__init__(gym.spaces.Box(0, 255, (8, 8), np.uint8), images)
        self.time, self.lengths = (torch.tensor(x, device=device) for x in ([0] * 3, [1, 2, 9]))

    def step(self, actions):
        ended = self.time.add_(1) % self.lengths == 0
        return self.observations, self.time, ended, ended, {}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("redraw", ["step", "episode"])
def test_a_wrappers_step_is_replayed_from_a_graph(mode, redraw):
    def build(device, tiny):
        envs = AugmentObservation(
            Ticking(device), Crop(), redraw=redraw, seed=0, autoreset_mode=mode
        )
        envs.reset()
        return Contest(lambda: envs.step(None)[0])

    with KERNELS.watched():
        agreement.check(Case("a step", build, launches=0), KERNELS.device, tiny=True)
