"""Transforms of one's own, plain functions, and subclasses of the built-in ones."""

import copy
import dataclasses
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from tests.augment.cases import frames
from tests.wrappers.test_augment_observation import ACTIONS, Still
from vecprep.augment import Compose, Crop, Cutout, Flip, Identity, OneOf, Param, Transform
from vecprep.wrappers import AugmentObservation


class Shift(Transform):
    """Adds a level to each channel, and works in place."""

    def __init__(self, most=9, **options):
        super().__init__(**options)
        self.most = most

    def parameters(self, image):
        return [Param("levels", 0, self.most, "int64", (image.channels,))]


class OnTensors(Shift):
    def transform_torch(self, images, params):
        return images.add_(params["levels"][:, :, None, None].to(images.dtype))


class OnArrays(Shift):
    def transform_numpy(self, images, params):
        images += params["levels"][:, :, None, None].astype(images.dtype)
        return images


class OnBoth(OnTensors, OnArrays):
    pass


def declaring(*declared):
    class Declares(OnArrays):
        def parameters(self, image):
            return list(declared)

    return Declares(seed=0)


@pytest.fixture(params=[OnTensors, OnArrays, OnBoth])
def kind(request, path):
    return OnBoth if path.name == "cuda" else request.param


@pytest.mark.parametrize(
    ("shape", "axis", "levels"),
    [
        ((5, 8, 9, 3), "auto", (5, 1, 1, 3)),
        ((5, 4, 8, 9), "auto", (5, 4, 1, 1)),
        ((5, 8, 9), "auto", (5, 1, 1)),
        ((5, 2, 8, 9, 3), "auto", (5, 1, 1, 1, 3)),
        ((5, 2, 3, 8, 9), "auto", (5, 1, 3, 1, 1)),
        ((5, 4, 8, 9), None, (5, 1, 1, 1)),
        ((0, 8, 9, 3), "auto", (0, 1, 1, 3)),
    ],
)
def test_either_method_serves_every_kind_and_layout(path, kind, shape, axis, levels):
    images = path.put(frames(*shape))
    drawn = path.get(dict(kind(channel_axis=axis, seed=1).sample(images)))["levels"]
    result = path.get(kind(channel_axis=axis, seed=1)(images))
    assert_array_equal(result, frames(*shape) + drawn.reshape(levels).astype(np.uint8), strict=True)
    assert result.flags.c_contiguous
    assert_array_equal(path.get(images), frames(*shape))


def test_it_combines_with_kernels_and_takes_out(path, kind):
    both = Compose(Crop(2), Flip(), OneOf(kind(), Cutout(2, 4)), Flip(1.0), seed=0)
    images, out = frames(16, 9, 9, 3), path.put(np.zeros((16, 9, 9, 3), np.uint8))
    params = both.sample(images)
    assert both.apply(path.put(images), params, out) is out

    def own(prefix):
        return {k.removeprefix(prefix): v for k, v in params.items() if k.startswith(prefix)}

    moved = Flip().apply(Crop(2).apply(images, own("0/")), own("1/"))
    shifted = moved + params["2/0/levels"][:, None, None].astype(np.uint8)
    chosen = params["2/choice"].reshape(-1, 1, 1, 1)
    expected = np.where(chosen == 0, shifted, Cutout(2, 4).apply(moved, own("2/1/")))
    assert_array_equal(path.get(out), expected[:, :, ::-1])


def test_entries_of_one_size_share_what_they_have_in_common(path):
    batch = path.put({"rgb": frames(), "depth": frames()[..., 0]})
    params = Compose(OnBoth(), Cutout(2, 9), seed=0).sample(batch)
    rgb, depth = (path.get(dict(params[key])) for key in batch)
    assert (rgb.pop("0/levels").shape, depth.pop("0/levels").shape) == ((8, 3), (8, 1))
    np.testing.assert_equal(rgb, depth)


@pytest.mark.slow
def test_gradients_compilation_and_channels_last():
    images = torch.rand(4, 3, 8, 8).contiguous(memory_format=torch.channels_last).requires_grad_()
    both = Compose(Flip(), Flip(), OnTensors(), seed=0)
    params = both.sample(images)
    result = torch.compile(both.apply, fullgraph=True, backend="eager")(images, params)
    assert torch.equal(result, both.apply(images, params))
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert (torch.autograd.grad(result.sum(), images)[0] == 1).all()


@pytest.mark.parametrize(
    "images", [torch.empty(2, 3, 8, 8, device="meta"), torch.zeros(2, 3, 8, 8, requires_grad=True)]
)
def test_a_numpy_transform_refuses_what_numpy_cannot_take(images):
    transform = OnArrays()
    before = transform.state_dict()
    with pytest.raises(TypeError, match=r"OnArrays has only transform_numpy.*transform_torch"):
        transform(images)
    assert transform.state_dict() == before


class Corner(Transform):
    def __init__(self, side):
        super().__init__()
        self.side = side

    def parameters(self, image):
        return [Param("at", 0, image.height - self.side, "int64")]

    def output_size(self, image):
        return self.side, self.side

    def output_bounds(self, image, low, high):
        return low, high

    def transform_numpy(self, images, params):
        spans = [slice(at, at + self.side) for at in params["at"]]
        return np.stack([image[:, span, span] for image, span in zip(images, spans, strict=True)])


def test_hooks_change_the_size_the_centre_and_the_space():
    assert_array_equal(Corner(4).center(frames()), frames()[:, 8:12, 8:12])
    assert_array_equal(OnBoth().center(frames()), frames())
    space = gym.spaces.Box(0.25, 0.5, (8, 8, 3))
    envs = AugmentObservation(Still(space), Corner(4))
    assert envs.single_observation_space == gym.spaces.Box(0.25, 0.5, (4, 4, 3))
    assert envs.reset()[0] in envs.observation_space
    wider = AugmentObservation(Still(space), np.sqrt).single_observation_space
    assert wider == gym.spaces.Box(0, 1, (8, 8, 3))


@dataclasses.dataclass(frozen=True)
class Noise(Transform):
    most: int = 3

    def __post_init__(self):
        super().__init__()

    def parameters(self, image):
        return [Param("noise", 0, self.most, "int64", (image.channels, image.height, image.width))]

    def transform_torch(self, images, params):
        return images + params["noise"].to(images.dtype)


@pytest.mark.parametrize("make", [Noise, lambda: Corner(4), lambda: Compose(OnBoth(3), np.invert)])
def test_copies_carry_on(make):
    transform, loaded = make(), make()
    transform(frames())
    loaded.load_state_dict(transform.state_dict())
    twins = [loaded, copy.deepcopy(transform), pickle.loads(pickle.dumps(transform))]
    expected = transform(frames())
    for twin in twins:
        assert_array_equal(twin(frames()), expected)


def test_a_pickle_names_nothing_private():
    envs = AugmentObservation(Still(gym.spaces.Box(0, 1, (8, 8, 3))), Compose(Crop(), OnBoth()))
    stored = pickle.dumps((envs.reset(), envs, envs.transform.sample(frames())))
    assert b"vecprep.augment:Crop" in stored
    assert b"vecprep.augment._" not in stored
    assert b"vecprep._" not in stored


def test_a_wrapper_resumes_draws_that_differ_between_entries():
    boxes = {"depth": (8, 8, 1), "rgb": (8, 8, 3)}
    still = Still(gym.spaces.Dict({key: gym.spaces.Box(0, 1, s) for key, s in boxes.items()}))
    envs, loaded = (AugmentObservation(still, OnBoth(), redraw="episode") for _ in range(2))
    first = envs.reset()[0]
    loaded.load_state_dict(envs.state_dict())
    np.testing.assert_equal(loaded.step(ACTIONS)[0], first)


def test_an_attribute_may_change_unless_it_changes_what_was_declared():
    transform = OnBoth()
    transform.most = 0
    assert_array_equal(transform(frames()), frames())
    transform.calls = 1
    transform.calls += 1
    with pytest.raises(AttributeError, match="most is fixed"):
        transform.most = 3
    assert (transform.most, transform.calls) == (0, 2)


def test_every_kind_of_parameter_has_its_distribution():
    params = declaring(
        Param("flag", False, True, "bool"),
        Param("die", -1, 1, "int64", weights=(1, 0, 3)),
        Param("side", 1, 2, "int64"),
        Param("top", 0, 3, "int64", minus="side"),
        Param("noise", -2, 2, shape=2, normal=True),
    ).sample(np.broadcast_to(np.uint8(0), (20_000, 8, 8)))
    assert params["flag"].dtype == bool
    assert params["flag"].mean() == pytest.approx(0.5, abs=0.02)
    assert_allclose(np.bincount(params["die"] + 1) / 20_000, [0.25, 0, 0.75], atol=0.02)
    assert set(params["top"] + params["side"]) == {1, 2, 3}
    at = np.array([-2, -1, 0, 0.5, 1.999])
    assert_allclose((params["noise"].reshape(-1, 1) <= at).mean(0), stats.norm.cdf(at), atol=0.01)
    assert np.abs(params["noise"]).max() == 2


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ([Param("a", 1, 0)], "'a' has an empty range: expected low <= high, got 1 to 0"),
        ([Param("a", 0, 5, "int64"), Param("b", 0, 4, "int64", minus="a")], "'b' has an empty"),
        ([Param("a", 0.2, 0.8, "int64")], "whole bounds"),
        ([Param("a", 0, np.inf)], "finite"),
        ([Param("a", 0, 2**31, "int64")], "at most"),
        ([Param("a", 0, 2, "bool")], "at most 1"),
        ([Param("a", 0, 1, "float64")], "'float32', 'int64', 'bool'"),
        ([Param("a", 0, 1, shape=(-1,))], "at least 0"),
        ([Param("a", 0, 1, shape=(2**20, 2**20))], "values a sample"),
        ([Param("a", 0, 2, "int64", weights=(1, 1))], "a weight for each"),
        ([Param("a", 0, 2, "int64", minus="b")], "that one first"),
        ([Param("a", 0, 1), Param("a", 0, 1)], "differ"),
        ([("a", 0, 1)], "list of Param"),
    ],
)
def test_a_wrong_declaration_names_the_transform(declared, message):
    with pytest.raises((TypeError, ValueError), match=f"Declares.*{message}"):
        Compose(Flip(), declaring(*declared))(frames())


@pytest.mark.parametrize(
    ("spoil", "error", "found"),
    [
        (lambda x: x[:, :, 1:], ValueError, "shape .*19"),
        (lambda x: x[1:], ValueError, r"shape \(7,"),
        (lambda x: x / 2, TypeError, "dtype float"),
        (lambda x: None, TypeError, "NoneType"),
        (lambda x: x.cpu().numpy() if torch.is_tensor(x) else torch.tensor(x), TypeError, "a"),
    ],
)
def test_a_wrong_result_names_the_transform_and_costs_no_draw(path, spoil, error, found):
    class Spoils(Shift):
        def transform_torch(self, images, params):
            return spoil(images)

        transform_numpy = transform_torch

    for transform, name in [(Spoils(), r"Spoils\.transform_"), (OneOf(Crop(), spoil), "<lambda>")]:
        before = transform.state_dict()
        with pytest.raises(
            error, match=rf"{name}.* must give .*uint8 of shape \(8, .*got .*{found}"
        ):
            transform(path.put(frames()))
        assert transform.state_dict() == before


def test_a_transform_needs_a_method():
    with pytest.raises(TypeError, match="Shift needs a transform_torch or a transform_numpy"):
        Shift()


def test_a_function_gets_the_whole_batch_as_it_came(path):
    seen = []

    def invert(images):
        seen.append(path.get(images).copy())
        return 255 - images

    choice, images = OneOf(invert, Identity(), seed=0), frames()
    params = choice.sample(images)
    expected = np.where(params["choice"].reshape(-1, 1, 1, 1), images, 255 - images)
    assert_array_equal(path.get(choice.apply(path.put(images), params)), expected)
    assert_array_equal(path.get(choice.center(path.put(images))), images)
    assert_array_equal(seen, [images])


def test_a_functions_view_comes_back_as_ordinary_memory():
    result = Compose(np.fliplr)(frames())
    assert torch.from_numpy(result).equal(torch.from_numpy(frames()).flip(1))


class InMethod(Crop):
    def transform_torch(self, images, params):
        return 255 - super().transform_torch(images, params)


def test_an_overridden_method_runs_once_everywhere_and_with_the_same_draws(path):
    images = path.put(frames(3, 8, 8, 3))
    for combine in (lambda part: part, Compose, lambda part: OneOf(Compose(Flip(), part))):
        ours, plain = (path.get(combine(kind(seed=0))(images)) for kind in (InMethod, Crop))
        assert_array_equal(ours, 255 - plain)
    still = Still(gym.spaces.Box(0, 255, (8, 8, 3), np.uint8), images)
    for redraw in ("step", "episode"):
        both = [AugmentObservation(still, k(), redraw=redraw, seed=0) for k in (InMethod, Crop)]
        for call in (lambda envs: envs.reset(), lambda envs: envs.step(ACTIONS)):
            ours, plain = (path.get(call(envs)[0]) for envs in both)
            assert_array_equal(ours, 255 - plain)


ADVICE = {
    "apply": "write transform_torch.*transform_numpy",
    "__call__": "write transform_torch.*transform_numpy.*plain function",
    "center": r"write output_size.*plain function.*transform\.center",
    "sample": "write parameters",
}


@pytest.mark.parametrize("name", ADVICE)
def test_overriding_a_public_method_is_refused_however_it_is_done(name):
    def refused():
        return pytest.raises(TypeError, match=f"Mine overrides {name}.*{ADVICE[name]}")

    def method(*args):
        pass

    with refused():
        type("Mine", (Crop,), {name: method})
    with refused():
        type("Mine", (type("Mixin", (), {name: method}), Crop), {})

    cls = type("Mine", (Crop,), {})
    earlier = cls()
    with refused():
        setattr(earlier, name, method)
    setattr(cls, name, method)
    with refused():
        cls()
    with refused():
        Compose(earlier)(frames())


def test_a_transform_that_skips_the_constructor_is_told_to_call_it():
    class Skips(OnArrays):
        def __init__(self):
            self.most = 3

    for use in (lambda own: own(frames()), Compose, pickle.dumps, Transform.state_dict):
        with pytest.raises(TypeError, match=r"Skips has not run .* call super\(\).__init__\(\)"):
            use(Skips())


def test_a_seed_cannot_be_assigned_unless_the_subclass_takes_one_itself():
    class KeepsSeed(OnArrays):
        def __init__(self, seed):
            super().__init__(seed=seed)
            self.seed = seed

    assert copy.deepcopy(KeepsSeed(3)).seed == 3
    for transform in (Crop(), Compose(Crop()), OnArrays()):
        with pytest.raises(AttributeError, match="seed is fixed"):
            transform.seed = 3


def test_a_subclass_cannot_send_a_kernel_out_of_bounds():
    class Upwards(Crop):
        def parameters(self, image):
            return [Param("top", self.pad, 99, "int64"), Param("left", 4, 4, "int64")]

    with pytest.raises(ValueError, match="'top' must be a whole number from 0 to 8"):
        Upwards(seed=0)(frames())
