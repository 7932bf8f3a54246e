"""ToFloat, against float64 and against torch's own rounding."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import vecprep
from tests.augment.cases import frames
from vecprep.augment import (
    ColorJitter,
    Compose,
    Crop,
    Cutout,
    Flip,
    Grayscale,
    Identity,
    OneOf,
    Rotate90,
    ToFloat,
    Transform,
    contact_sheet,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def by_torch(images, scale=1 / 255, shift=0.0, dtype=torch.float32):
    images = torch.as_tensor(images).cpu()
    wide = torch.float64 if torch.float64 in (images.dtype, dtype) else torch.float32
    return (images.to(wide) * scale + shift).to(dtype)


def assert_same(found, expected):
    found, expected = (torch.as_tensor(x).cpu() for x in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def can_hold(path, dtype):
    return path.device is not None or dtype is not torch.bfloat16


class Invert(Transform):
    def transform_torch(self, images, params):
        return 255 - images


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels_first", [False, True])
def test_every_level_is_near_float64s_and_rounded_as_torch_does(any_path, dtype, channels_first):
    levels = np.arange(3 * 256).astype(np.uint8).reshape(1, 16, 16, 3)
    convert = ToFloat(2 / 255, -1, dtype=dtype, channels_first=channels_first)
    if not can_hold(any_path, dtype):
        with pytest.raises(TypeError, match="NumPy has no bfloat16"):
            convert(levels)
        return
    result = convert(any_path.put(levels))
    assert type(result) is type(any_path.put(levels))
    result = torch.as_tensor(result).cpu()
    assert result.is_contiguous()
    result = result.movedim(1, -1) if channels_first else result
    assert_same(result, by_torch(levels, 2 / 255, -1, dtype))
    error = np.abs(result.double().numpy() - (levels / 127.5 - 1)).max()
    assert error <= 2 * torch.finfo(dtype).eps  # the scale and the product, up to 2, are rounded


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_ties_subnormals_and_overflow_round_as_in_torch(any_path, dtype):
    halves = torch.arange(0, 2**15, 61).short().view(dtype).float()
    edges = torch.tensor([65504, 65519.996, 65520, 2**-25, 2**-14, 3.4e38, torch.inf, torch.nan])
    tie = 1 << (12 if dtype is torch.float16 else 15)
    near = [
        (halves.view(torch.int32) + by).view(torch.float32) for by in (0, tie - 1, tie, tie + 1)
    ]
    values = torch.cat([*near, edges, torch.arange(1, 40) * 2.0**-25])
    images = torch.stack([values, -values])[None]
    given = any_path.put(images.numpy()) if can_hold(any_path, dtype) else images
    assert_same(ToFloat(1, dtype=dtype)(given), images.to(dtype))


@pytest.mark.parametrize("source", ["?", "i2", "u2", "i8", "f2", "f4", "f8"])
def test_any_dtype_converts(any_path, source):
    images = frames(2, 5, 6, 2, dtype=source) * np.array(255).astype(source)
    convert = ToFloat(0.3, 0.1, channels_first=True)
    assert_same(convert(any_path.put(images)), by_torch(images, 0.3, 0.1).movedim(-1, 1))


BEFORE = [
    Crop(2),
    Crop(3, size=(5, 8), fill="edge"),
    OneOf(Flip(), Cutout(1, 3), Identity()),
    Compose(Crop(1, size=6), Rotate90()),
    Invert(),
    lambda images: images // 2,
]


@settings(max_examples=12, phases=[Phase.generate])
@given(st.sampled_from(BEFORE), st.sampled_from(DTYPES), st.booleans(), st.data())
def test_it_converts_what_the_transforms_before_it_give(any_path, before, dtype, moves, data):
    dtype = dtype if can_hold(any_path, dtype) else torch.float16
    count, stack = data.draw(st.sampled_from([3, 1, 0])), data.draw(st.sampled_from([(), (2,)]))
    axis, channels = data.draw(st.sampled_from([-1, -3])), data.draw(st.sampled_from([3, 1, 4, 9]))
    images = any_path.put(frames(count, *stack, 7, 8, channels))
    images = (torch if any_path.device else np).moveaxis(images, -1, axis)
    if data.draw(st.booleans()):  # the other order in memory
        images = images.contiguous() if any_path.device else images.copy()
    plain = Compose(before, channel_axis=axis, seed=1)
    last = ToFloat(shift=-0.5, dtype=dtype, channels_first=moves)
    fused = Compose(before, last, channel_axis=axis, seed=1)

    def expected(result):
        return by_torch(result, shift=-0.5, dtype=dtype).movedim(axis, -3 if moves else axis)

    result = fused(images)
    assert_same(result, expected(plain(images)))
    assert_same(fused.center(images), expected(plain.center(images)))
    assert_same(fused.apply(images, fused.sample(images)), expected(plain(images)))
    out = torch.zeros(*result.shape, 2, dtype=dtype, device=any_path.device)[..., 0]
    out = out if any_path.device else out.numpy()
    assert fused(images, out=out) is out
    assert_same(out, expected(plain(images)))


def test_it_follows_a_change_of_colours(any_path):
    images = any_path.put(frames(2, 6, 6, 3))
    result = Compose(ColorJitter(), ToFloat(1, -9, channels_first=True), seed=0)(images)
    assert_same(result, by_torch(ColorJitter(seed=0)(images), 1, -9).movedim(-1, 1))


def test_memory_is_channels_first_if_they_move_and_otherwise_keeps_its_format(any_path):
    last = torch.from_numpy(frames(2, 6, 6, 3)).to(any_path.device)
    convert = ToFloat(channels_first=True)
    assert convert(last.movedim(-1, 1)).is_contiguous(memory_format=torch.channels_last)
    assert convert(last.movedim(-1, 1).contiguous().movedim(1, -1)).is_contiguous()
    assert_same(convert(last[..., 0]), by_torch(last[..., 0]))  # grey: no channels to move


def test_transforms_after_it_get_its_floats(any_path):
    images = any_path.put(frames(4, 6, 8, 3))
    first = ToFloat(channels_first=True)
    later = [Crop(1), lambda x: x * 2, Cutout(1, 3), Flip(), ToFloat(2, 1, dtype="float16")]
    expected = Compose(*later, seed=0)(first(images))
    whole = Compose(first, *later, seed=0)
    assert_same(whole(images), expected)
    assert_same(whole(images[:0]), expected[:0])


def test_choices_may_each_convert_alike(any_path):
    images = any_path.put(frames(8, 6, 8, 3))
    each = OneOf(Compose(Crop(1), ToFloat()), Compose(Flip(), ToFloat()), seed=0)
    assert_same(each(images), by_torch(OneOf(Crop(1), Flip(), seed=0)(images)))


def test_a_dicts_images_convert_and_share_their_draw(path):
    batch = path.put({"rgb": frames(), "depth": frames()[..., 0], "joints": np.ones((8, 2))})
    result = Compose(Crop(4), ToFloat(channels_first=True))(batch)
    assert_same(result["rgb"][:, 0], result["depth"])
    assert result["joints"] is batch["joints"]


def test_a_batch_that_is_split_over_threads_and_chunks():
    images = frames(300, 64, 64, 3)
    result = Compose(Crop(4), ToFloat(channels_first=True), seed=0)(images)
    assert_same(result, by_torch(Crop(4, seed=0)(images)).movedim(-1, 1))


def test_gradients_and_meta_tensors_pass():
    images = torch.rand(2, 6, 8, 3, requires_grad=True)
    convert = ToFloat(0.5, 1, dtype="bfloat16", channels_first=True)
    convert(images).sum().backward()
    assert_same(images.grad, torch.full_like(images, 0.5))
    result = convert(images.to("meta"))
    assert (result.is_meta, result.dtype, result.shape) == (True, torch.bfloat16, (2, 3, 6, 8))


@pytest.mark.slow
def test_it_compiles_as_one_graph():
    images, convert = torch.from_numpy(frames()), ToFloat(dtype="float16", channels_first=True)
    transform = Compose(Crop(2), convert, Cutout(1, 3))
    compiled = torch.compile(transform.apply, fullgraph=True, backend="aot_eager")
    params = transform.sample(images)
    assert_same(compiled(images, params), transform.apply(images, params))
    for call in (convert, transform.center):  # which draw nothing
        assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(images), call(images))
    torch.compiler.reset()


def test_copies_and_saved_states_go_on_alike(tmp_path):
    def make(seed):
        return Compose(Crop(2), ToFloat(2, 1, dtype=torch.float16, channels_first=True), seed=seed)

    original, loaded = make(0), make(1)
    vecprep.save(original, tmp_path / "state")
    vecprep.load(loaded, tmp_path / "state")
    twins = [loaded, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    expected = original(frames())
    for twin in twins:
        assert_same(twin(frames()), expected)


def test_a_contact_sheet_shows_its_floats():
    sheets = [contact_sheet(frames(), t) for t in (ToFloat(channels_first=True), Identity())]
    assert_same(*sheets)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (OneOf(ToFloat(), Identity()), "put ToFloat after it"),
        (OneOf(ToFloat(), ToFloat(channels_first=True)), "one dtype and order of axes"),
        (Compose(ToFloat(shift=-0.5), ColorJitter()), "gives -0.5 to 0.5: put ToFloat last"),
        (Compose(Compose(Flip(), ToFloat(1)), Grayscale(), Cutout(1, 2)), "gives 0 to 255"),
    ],
    ids=repr,
)
def test_combinations_that_cannot_be_right_are_refused(transform, message):
    for call in (transform, transform.center):
        with pytest.raises(ValueError, match=message):
            call(frames())


def test_a_subclass_with_code_of_its_own_is_refused():
    class Inverted(ToFloat):
        transform_torch = Invert.transform_torch

    with pytest.raises(TypeError, match="Compose your code with it"):
        Inverted(channels_first=True)(frames(dtype="f4"))


def test_bad_arguments_are_refused_and_draw_nothing():
    for options in ({"scale": np.nan}, {"shift": 1e39}, {"dtype": "uint8"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ToFloat(**options)
    with pytest.raises(TypeError, match="channels_first must be True or False"):
        ToFloat(channels_first=-3)
    with pytest.raises(AttributeError, match="scale is fixed"):
        ToFloat().scale = 2
    transform = Compose(Crop(2), ToFloat(dtype="bfloat16"))
    before = transform.state_dict()
    with pytest.raises(TypeError, match="NumPy has no bfloat16"):
        transform(frames())
    with pytest.raises(ValueError, match=r"out must be .* dtype bfloat16, got .* dtype uint8"):
        transform(torch.from_numpy(frames()), out=torch.from_numpy(frames()))
    assert transform.state_dict() == before
