"""What only tensors do: gradients, `meta`, compilation and low precision."""

import pytest
import torch

import vecprep
from tests.augment.cases import MAKERS, every_transform, frames, plan_of
from vecprep.augment import ColorJitter, Compose, Crop, Cutout, RandomConv


def tensor(*shape, dtype="uint8"):
    return torch.from_numpy(frames(*shape, dtype=dtype))


@every_transform
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_meta_tensors_show_that_nothing_is_read_back(make, dtype):
    transform, images = make(), torch.empty(8, 20, 20, 3, dtype=dtype, device="meta")
    params = transform.sample(images)
    assert all(values.is_meta for values in params.values())
    out = transform(images)
    for result in (transform.apply(images, params), transform.center(images, out=out)):
        assert (result.is_meta, result.dtype) == (True, dtype)
        assert result.shape == transform(frames()).shape


@every_transform
def test_gradients_agree_with_finite_differences(make):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(4, 3, 14, 14, dtype=torch.float64, generator=generator).requires_grad_()
    transform = make(seed=0)
    params = transform.sample(images)
    with vecprep.use_device_path():
        assert torch.autograd.gradcheck(
            lambda x: transform.apply(x, params), images, fast_mode=True
        )


def test_greys_have_finite_gradients_under_a_shift_of_hue():
    images = torch.full((4, 3, 5, 5), 0.5, requires_grad=True)
    ColorJitter(seed=0)(images).sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad.abs().sum() > 0


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@every_transform
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_apply_compiles_as_one_graph(make):
    transform, images = make(seed=0), tensor()
    compiled = torch.compile(transform.apply, fullgraph=True, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        params = transform.sample(images)
        with torch.compiler.set_stance(stance):
            result = compiled(images, params)
        assert (result.int() - transform.apply(images, params)).abs().max() <= 1


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_a_compiled_apply_takes_dicts_other_batch_sizes_and_gradients():
    transform = Compose(Crop(), Cutout(2, 6), ColorJitter(), seed=0)
    compiled = torch.compile(transform.apply, fullgraph=True, backend="aot_eager")
    for count in (4, 6):
        batch = {"image": tensor(count, 3, 12, 12, dtype="f4").requires_grad_()}
        params = transform.sample(batch)
        results = [apply(batch, params)["image"] for apply in (compiled, transform.apply)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), batch["image"]) for x in results))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_a_call_in_compiled_code_draws_anew_each_time():
    inside, outside = Crop(seed=0), Crop(seed=0)
    compiled = torch.compile(lambda images: inside(images) + 1, backend="eager")
    for _ in range(3):
        assert torch.equal(compiled(tensor()), outside(tensor()) + 1)


@every_transform
def test_bfloat16(make):
    images = tensor(dtype="f4").bfloat16()
    result = make(seed=0)(images)
    assert result.dtype == torch.bfloat16
    torch.testing.assert_close(result.float(), make(seed=0)(images.float()), rtol=0, atol=1 / 128)


def test_autocast_costs_no_precision():
    with vecprep.use_device_path(), torch.autocast("cpu"):
        result = RandomConv(seed=0)(tensor(dtype="f4"))
    torch.testing.assert_close(result, RandomConv(seed=0)(tensor(dtype="f4")))


def test_autograd_notices_a_write_to_out():
    out, weight = tensor(dtype="f4"), torch.ones((), requires_grad=True)
    loss = (out * weight).sum()
    Crop()(tensor(dtype="f4"), out=out)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("value", [-1e9, 1e9, float("nan")])
@pytest.mark.parametrize("name", ["Crop", "Translate", "OneOf"])
def test_unread_parameters_stay_in_bounds(name, value):
    """On an accelerator and in a graph, values are not checked."""
    transform, images = MAKERS[name](), tensor()
    plan = plan_of(transform, images)
    drawn = torch.full((len(images), plan.stage.columns), value)
    with vecprep.use_device_path():
        assert plan.run(images, drawn).shape == transform(images).shape
