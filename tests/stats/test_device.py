"""What the device path promises beyond giving the same numbers."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import vecprep
from testing.gpu.moments import RslFormula
from testing.gpu.watching import is_launch, recording, torch_operations
from vecprep import Normalizer, RewardNormalizer, ValueNormalizer
from vecprep._core import core_of
from vecprep._ops import mirrored as resident
from vecprep._ops.table import VAR
from vecprep._ops.torch import moments


def observe(normalizer, x, flags):
    return normalizer.denormalize(normalizer({"image": x, "vector": x[:, 0, 0]}, flags))["image"]


def observe_plainly(normalizer, x, flags):
    return normalizer(x) + normalizer.normalize(x)


def reward(scaler, x, flags):
    scaled = scaler(x[:, 0, 0, 0], flags, ~flags)
    return scaler.denormalize(scaled) + scaler.rollout(x[:, 0, 0], time_axis=1).sum(1)


def value(values, x, flags):
    values.update(x[:, 0, 0], flags)
    return values.normalize(x) + values.denormalize(x)


USES = {
    "nested": (
        lambda: Normalizer({"image": (3, 2, 5), "vector": 5}, channel_axis=1, decay=0.9),
        observe,
    ),
    "plain": (lambda: Normalizer((3, 2, 5), decay=0.9, decay_per="sample"), observe_plainly),
    "shapeless": (Normalizer, observe_plainly),
    "rewards": (lambda: RewardNormalizer(4), reward),
    "rewards by env": (lambda: RewardNormalizer(4, per_env=True), reward),
    "values": (lambda: ValueNormalizer(5), value),
}


def batch(seed, device="cpu"):
    x = torch.randn(4, 3, 2, 5, generator=torch.Generator().manual_seed(seed))
    return x.to(device), torch.tensor([True, False, True, seed % 2 == 0]).to(device)


@pytest.mark.parametrize("name", USES)
def test_nothing_is_read_back(name):
    make, use = USES[name]
    normalizer = make()
    for seed in range(2):
        assert use(normalizer, *batch(seed, "meta")).is_meta


@pytest.mark.parametrize("name", USES)
@pytest.mark.slow
def test_compiles_to_one_graph_that_learns(name):
    make, use = USES[name]
    eager, traced = make(), make()
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: use(traced, *args), fullgraph=True, backend="aot_eager")
    for seed in range(3):
        assert_allclose(compiled(*batch(seed)), use(eager, *batch(seed)), atol=1e-5)
    for path, stats in core_of(eager).statistics().items():
        assert_allclose(core_of(traced).statistics()[path].row(VAR), stats.row(VAR), rtol=1e-9)


@pytest.mark.parametrize("name", USES)
def test_paths_may_alternate_and_leave_inference_mode(name):
    make, use = USES[name]
    host, mixed = make(), make()
    for seed in range(4):
        expected = use(host, *batch(seed))
        if seed == 2:
            result = use(mixed, *batch(seed))
        else:
            with vecprep.use_device_path(), torch.inference_mode(seed == 0):
                result = use(mixed, *batch(seed))
        assert_allclose(result, expected, atol=1e-5)


def test_a_meta_batch_loses_nothing():
    normalizer = Normalizer()
    with vecprep.use_device_path():
        normalizer(torch.tensor([0.0, 2.0]))
    normalizer(torch.empty(5, device="meta"))
    assert (normalizer.stats.mean, normalizer.stats.count) == (1, 2)


def test_gradients_flow_to_the_input_alone():
    x = torch.tensor([0.0, 4.0, 2.0, 500.0], requires_grad=True)
    Normalizer()(x, mask=torch.tensor([True, True, False, False])).sum().backward()
    assert x.grad.tolist() == [0.5, 0.5, 0.5, 0]


def test_vmap_takes_the_device_path():
    normalizer = Normalizer()
    normalizer.update([[0.0], [2.0]])
    assert torch.vmap(normalizer.normalize)(torch.full((2, 1, 1), 3.0)).flatten().tolist() == [2, 2]


def test_large_batches_are_measured_in_chunks():
    data = np.random.default_rng(0).integers(0, 256, (700, 64, 64, 3), np.uint8)
    normalizer = Normalizer(data.shape[1:], channel_axis=-1)
    with vecprep.use_device_path():
        normalizer.update(torch.from_numpy(data), torch.arange(700) % 2 == 0)
    assert_allclose(normalizer.stats.var, data[::2].var((0, 1, 2)), rtol=1e-9)


def test_a_device_without_float64_keeps_the_statistics_right(monkeypatch):
    for module in (moments, resident):
        monkeypatch.setattr(module, "has_float64", lambda device: False)
    data = np.random.default_rng(0).normal(10_000, 1, (200, 64, 3)).astype(np.float32)
    normalizer = Normalizer(3)
    normalizer.stats.update_from_moments([10_000] * 3, [1] * 3, 1)
    with vecprep.use_device_path():
        for values in data:
            normalizer(torch.from_numpy(values))
    exact = data.reshape(-1, 3).astype(np.float64)
    assert_allclose(normalizer.stats.mean, exact.mean(0), atol=1e-5)
    assert_allclose(normalizer.stats.var, exact.var(0), rtol=1e-5)


@pytest.mark.parametrize("name", ["plain", "rewards"])
@pytest.mark.slow
def test_a_compiled_call_in_inference_mode_and_eager_ones_after(name):
    make, use = USES[name]
    host, traced = make(), make()
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: use(traced, *args), fullgraph=True, backend="aot_eager")
    with torch.inference_mode():
        assert_allclose(compiled(*batch(0)), use(host, *batch(0)), atol=1e-5)
    expected = use(host, *batch(1))
    with vecprep.use_device_path():
        assert_allclose(use(traced, *batch(1)), expected, atol=1e-5)


@pytest.mark.slow
def test_a_moving_gamma_does_not_compile_again_and_again():
    eager, traced = RewardNormalizer(4), RewardNormalizer(4)
    torch.compiler.reset()
    compiled = torch.compile(traced.__call__, fullgraph=True, backend="aot_eager")
    for seed in range(12):  # past the limit of eight compilations
        eager.gamma = traced.gamma = 0.9 + seed / 200
        x, flags = batch(seed)
        assert_allclose(compiled(x[:, 0, 0, 0], flags), eager(x[:, 0, 0, 0], flags), rtol=1e-6)


def test_an_edit_that_could_not_reach_the_device_is_refused():
    normalizer = Normalizer()
    normalizer(torch.ones(2, 2, requires_grad=True))
    with pytest.raises(ValueError, match="read-only"):
        normalizer.stats.mean[:] = 0
    normalizer.stats.mean = [0, 0]
    assert normalizer.normalize(torch.zeros(2, requires_grad=True)).tolist() == [0, 0]


def test_a_frozen_step_keeps_its_constants_until_the_statistics_change():
    normalizer, x, launches = Normalizer(1), torch.tensor([[3.0]]), []

    def note(operation, args, kwargs):
        launches.extend([operation] * is_launch(operation))
        return operation(*args, **kwargs)

    def edit():
        normalizer.stats.mean[:] = 2

    changes = [
        (lambda: normalizer.update([[0.0], [2.0]]), 2),
        (edit, 1),
        (lambda: normalizer.update(torch.tensor([[1.0], [3.0]])), 1),
        (lambda: normalizer.update(torch.tensor([[2.0]] * 12)), 2),
        (lambda: setattr(normalizer.stats, "mean", [0]), 6),
    ]
    with vecprep.use_device_path():
        for change, expected in changes:
            change()
            assert_allclose(normalizer.normalize(x), [[expected]], rtol=1e-6)
        with torch_operations(note):
            normalizer.normalize(x)
        assert len(launches) == 3
        core_of(normalizer.stats).table.share(x.device).data[1] = 1
        assert_allclose(normalizer.normalize(x), [[4]], rtol=1e-6)


@pytest.mark.parametrize("learn", [False, True])
def test_reading_and_assigning_leave_a_captured_graph_its_statistics(learn):
    normalizer, x = Normalizer(()), torch.tensor([0.0, 2.0])
    with vecprep.use_device_path():
        core_of(normalizer).run(x, learn)
        assert normalizer.stats.mean == learn
        with recording(steps := []):
            result = core_of(normalizer).run(x, learn)
        assert normalizer.stats.var == 1
        normalizer.stats.update_from_moments(1.0, 1.0, 1e12)
        normalizer.stats.var = 4.0
        for step in steps:
            step()
    assert_allclose(result, [-0.5, 0.5], rtol=1e-6)


def test_tensors_on_two_devices_are_refused():
    with torch._subclasses.FakeTensorMode():
        x, mask = torch.ones(2, device="meta"), torch.ones(2, dtype=torch.bool, device="mps")
        with pytest.raises(ValueError, match="the batch is on meta, but mask is on mps"):
            Normalizer(())(x, mask)


def test_the_gpu_checks_peer_is_rsl_rls_formula():
    from rsl_rl.modules import EmpiricalNormalization

    theirs, copied = EmpiricalNormalization(5), RslFormula(torch.ones(1, 5))
    for seed in range(3):
        theirs.update(x := batch(seed)[0][:, 0, 0] + seed)
        assert_allclose(copied(x, True), theirs(x), atol=1e-6)
