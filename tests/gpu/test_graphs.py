"""A replayed graph does what the same call would do now, or the change that it misses raises."""

import copy
import re
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vecprep
from testing.free_env import FreeEnv, free_simulator
from testing.gpu.watching import captured, name_of, recording, tensors_in, torch_operations
from testing.paths import KERNELS, PATHS
from vecprep.augment import Crop, Flip
from vecprep.nn import Normalize, PopArt, log_prob, sample_actions
from vecprep.replay import RolloutBuffer
from vecprep.wrappers import (
    AugmentObservation,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordTransitions,
)

DEVICE_PATHS = [KERNELS] if KERNELS.device != "cpu" else [PATHS[2], KERNELS]


def data(device):
    return torch.arange(12.0, device=device).view(4, 3) ** 2


def freezing(normalizer):
    return lambda on: normalizer.unfreeze() if on else normalizer.freeze()


def normalizer(x, **options):
    (own := vecprep.Normalizer(**options))(x)
    return partial(own, x), [freezing(own)]


def module(x, in_forward=True):
    own = Normalize(3, learn_in_forward=in_forward).to(x.device)
    call = partial(own, x) if in_forward else lambda: (own.update(x), own(x))
    return call, [own.train, freezing(own)]


def stack(x, nested=False):
    env = free_simulator({"a": x, "b": x[:, :2]} if nested else x, finals=nested)
    (envs := NormalizeReward(NormalizeObservation(env))).reset()
    switches = [freezing(envs.normalizer), freezing(envs.env.normalizer)]
    switches += [partial(vecprep.set_training, envs), partial(setattr, envs, "update_running_mean")]
    return lambda: (env.result[1].copy_(x[:, 0]), envs.step(None))[1], switches


def rewards(x, whole_rollout):
    own, ended = vecprep.RewardNormalizer(3), x < 0
    call = partial(own.rollout, x, ended) if whole_rollout else partial(own, x[1], ended[1])
    return call, [freezing(own)]


SUBJECTS = {
    "normalizer": normalizer,
    "update last": partial(normalizer, update_first=False, decay=0.5),
    "module": module,
    "module's update": partial(module, in_forward=False),
    "stack": stack,
    "nested stack with finals": partial(stack, nested=True),
    "rewards": partial(rewards, whole_rollout=False),
    "rewards of a rollout": partial(rewards, whole_rollout=True),
}


@pytest.mark.parametrize("captured_on", [True, False])
@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("path", DEVICE_PATHS, ids=str)
def test_a_graph_follows_every_switch(path, name, captured_on):
    def results(device, prepare):
        call, switches = SUBJECTS[name](x := data(device))
        switches[-1](captured_on)
        call()
        call, found = prepare(call), []
        for switch in reversed(switches):
            for on in not captured_on, captured_on, True:
                switch(on)
                x.mul_(1.25).add_(1)
                found.append([y.to("cpu", copy=True) for y in tensors_in(call())])
        return found

    on_host = results("cpu", lambda call: call)
    with path.active():
        replayed = results(path.device, partial(captured, device=path.device))
    torch.testing.assert_close(replayed, on_host)


@pytest.fixture
def x():
    with KERNELS.active():
        yield data(KERNELS.device)


def test_each_user_of_one_normaliser_has_its_own_switch(x):
    shared = vecprep.Normalizer(3)
    first, second = (Normalize.from_normalizer(shared).to(x.device) for _ in "ab")
    calls = [partial(first, x), partial(second, x[:1]), partial(first, x, update=False)]
    for call in calls:
        call()
    replay = captured(lambda: [call() for call in calls], KERNELS.device)
    with pytest.raises(RuntimeError, match="could not follow learn_in_forward"):
        first.learn_in_forward = False
    first.training = False
    replay()
    assert shared.stats.count == 5 + 1
    copy.deepcopy(second).eval()
    replay()
    assert shared.stats.count == 5 + 2


def test_a_graph_that_sets_the_mode_follows_a_freeze(x):
    layer = Normalize(3).to(x.device)

    def step():
        return layer.eval()(x), layer.train()(x)

    step()
    replay, counts = captured(step, KERNELS.device), []
    for on in True, False, True:
        freezing(layer)(on)
        replay()
        counts.append(layer.normalizer.stats.count)
    assert counts == [8, 8, 12]


def test_a_graph_captured_just_after_a_reset_draws_for_each_episode(x):
    env = FreeEnv(torch.arange(4 * 64.0, device=x.device).view(4, 1, 8, 8))
    envs = AugmentObservation(env, Crop(3, seed=0), redraw="episode")
    envs.reset(), envs.step(None), envs.reset()
    replay = captured(lambda: envs.step(None)[0], KERNELS.device)
    envs.reset()
    env.result[2][:2] = True
    first, second = replay().clone(), replay()
    assert [torch.equal(*pair) for pair in zip(first, second, strict=True)] == [0, 0, 1, 1]
    assert torch.equal(copy.deepcopy(envs).step(None)[0], replay())


def test_a_captured_frame_stack_keeps_its_memory(x):
    envs = FrameStack(env := free_simulator(x), 2)
    envs.reset(), envs.step(None)
    captured(lambda: envs.step(None), KERNELS.device)
    env.result = x.double(), *env.result[1:]
    with pytest.raises(RuntimeError, match="could not follow another dtype"):
        envs.reset()


def test_a_capture_refuses_to_copy_state_to_or_from_the_host(x):
    (normalizer := vecprep.Normalizer())(x)
    mean, unused = normalizer.stats.mean, vecprep.RunningMeanStd(3)
    load = partial(normalizer.load_state_dict, vecprep.Normalizer(3).state_dict())
    for call in lambda: normalizer.stats.mean, load, partial(unused.update, x):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            captured(call, KERNELS.device)
    np.testing.assert_array_equal(normalizer.stats.mean, mean)


def test_the_minibatches_of_a_replayed_rollout_read_nothing_back(x):
    rollout, operations = RolloutBuffer(4, 2, device=x.device), []
    envs = RecordTransitions(free_simulator(x), rollout)
    envs.reset(), envs.step(x)
    captured(partial(envs.step, x), KERNELS.device)()
    rollout.finish(lambda obs: obs[:, 0])

    def note(operation, args, kwargs):
        operations.append(name_of(operation))
        return operation(*args, **kwargs)

    batches = rollout.minibatches(3)
    next(batches)  # which tries the kernel
    with torch_operations(note):
        assert len(list(batches)) == 2
    assert "_local_scalar_dense" not in operations


def test_the_manuals_captured_rollout_runs(x, monkeypatch):
    @contextmanager
    def imitated(graph):
        graph.replay = torch.no_grad()(lambda: [step() for step in steps])
        with recording(steps := []):
            yield

    if x.device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
        monkeypatch.setattr(torch.cuda, "graph", imitated)
    page = (Path(__file__).parents[2] / "docs" / "rollouts.md").read_text()
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    rollout = RolloutBuffer(4, 3, device=x.device)
    envs = RecordTransitions(NormalizeObservation(FreeEnv(x)), rollout)
    names = {"torch": torch, "sample_actions": sample_actions, "log_prob": log_prob}
    names |= {"envs": envs, "rollout": rollout}
    names |= {"policy": lambda obs: obs[:, :2], "critic": lambda obs: obs[:, 0]}
    exec(code.replace('"cuda"', repr(x.device.type)).replace("range(1000)", "range(2)"), names)
    expected = log_prob(rollout.obs[..., :2], rollout.action)
    torch.testing.assert_close(names["log_probs"], expected)
    assert vecprep.normalizer_of(envs).stats.count == 4 * (1 + 1 + 2 * 3)  # reset, step, replays


def test_a_graph_follows_updates_on_the_host_and_they_follow_it(x):
    normalizer, host = vecprep.Normalizer(), vecprep.Normalizer()
    ones = np.ones((9, 3), np.float32)
    for each, batch in (normalizer, x), (host, x.numpy(force=True)):
        each(ones), each(batch)
    replay = captured(partial(normalizer, x), KERNELS.device)
    for _ in range(2):
        np.testing.assert_allclose(normalizer(ones), host(ones), rtol=1e-6)
        np.testing.assert_allclose(replay().cpu(), host(x.numpy(force=True)), rtol=1e-6)


def test_changes_that_a_graph_could_not_follow_raise_and_change_nothing(x):
    env = free_simulator(x.view(4, 3, 1, 1).expand(4, 3, 5, 5))
    inner = NormalizeObservation(AugmentObservation(env, Flip(seed=0)))
    (envs := NormalizeReward(inner)).reset()
    envs.step(None)
    captured(lambda: envs.step(None), KERNELS.device)
    for change in [
        lambda: setattr(inner, "obs_rms", copy.deepcopy(inner.obs_rms)),
        lambda: setattr(envs, "return_rms", vecprep.RunningMeanStd()),
        lambda: envs.normalizer(np.ones(4), np.zeros(4, bool)),
        lambda: inner.normalizer(x.view(4, 3, 1, 1).expand(4, 3, 5, 5).to("meta")),
        lambda: vecprep.set_training(envs, False),
    ]:
        with pytest.raises(RuntimeError, match="CUDA graph"):
            change()
    assert (envs.update_running_mean, inner.obs_rms.count, envs.return_rms.count) == (True, 8, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(5, 1), (700, 3)])
def test_popart_keeps_its_outputs_in_a_graph(x, inputs, outputs, dtype):
    head, targets = PopArt(inputs, outputs).to(x.device, dtype), x[:, :outputs]
    head.update(targets)
    weight, bias = (y.double().numpy(force=True) for y in (head.weight, head.bias))
    mean, std = head.stats.mean, head.stats.var**0.5
    replay = captured(partial(head.update, targets), KERNELS.device)
    x.mul_(3)
    replay()
    new_mean, new_std = head.stats.mean, head.stats.var**0.5
    assert (new_std > 2 * std).all()
    expected = weight * (std / new_std)[:, None], (bias * std + mean - new_mean) / new_std
    for found, values in zip((head.weight, head.bias), expected, strict=True):
        torch.testing.assert_close(found.cpu(), torch.tensor(values).to(dtype))


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("mode", ["raise", "warn", "ignore"])
def test_a_later_step_tells_of_nan(x, mode, in_graph):
    normalizer, spoilt = vecprep.Normalizer(on_nonfinite=mode), x.clone()
    step = partial(normalizer, {"a": x, "b": spoilt})
    step()
    first = captured(step, KERNELS.device) if in_graph else step
    spoilt[0, 1] = torch.nan
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        first()
        spoilt.copy_(x).cpu()  # which waits for a GPU
        if mode != "ignore":
            with pytest.raises(ValueError if mode == "raise" else RuntimeWarning, match="key 'b'"):
                step()
        step()
        assert [(each.count, each.skipped) for each in normalizer.stats.values()] == [
            (12, 0),
            (12, 1),
        ]
