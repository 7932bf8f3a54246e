"""What holds however a buffer is called, copied or captured."""

import collections
import gc
import inspect
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import vecprep
from testing.gpu.watching import recording
from testing.subjects import demos
from tests.replay.test_buffer import fill, random_step
from vecprep._core import core_of
from vecprep.replay import PhasicBuffer, PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from vecprep.replay._storage import memory as _memory
from vecprep.replay._storage import store as _store

each_kind = pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
Pair = collections.namedtuple("Pair", "left right")


@each_kind
@pytest.mark.parametrize("device", [None, "cpu"])
def test_the_bound_steps_equal_the_checked_route(kind, device):
    plain, nested = (kind(3, 5, n_step=2, device=device, seed=0) for _ in range(2))
    random, obs = np.random.default_rng(0), np.zeros((3, 2), np.float32)
    for t in range(30):
        step = random_step(random, obs + (random.random((3, 1)) < 0.2))
        step |= {"mask": random.random(3) < 0.8} if t % 2 else {}
        step |= {"first": random.random(3) < 0.2} if t % 3 == 0 else {}
        obs = step["next_obs"]
        nested.add(**{**step, "obs": (step["obs"],), "next_obs": (obs,)})
        step["next_obs"] = np.asfortranarray(obs) if t % 5 == 0 else obs
        plain.add(**{k: torch.from_numpy(x) if device and t % 4 else x for k, x in step.items()})
    found, expected = plain.sample(99), nested.sample(99)
    expected |= {key: expected[key][0] for key in ("obs", "next_obs")}
    assert list(found) == list(expected)
    for key, values in expected.items():
        assert type(found[key]) is type(values)
        np.testing.assert_array_equal(found[key], values, strict=True)


@each_kind
def test_a_load_into_a_fuller_buffer_leaves_nothing_of_it(path, kind):
    saved, fuller = (fill(kind(2, 40, device=path.device), steps) for steps in (3, 30))
    fuller.load_state_dict(saved.state_dict())
    for buffer in (saved, fuller):
        for t in range(9):
            step = random_step(np.random.default_rng(t), np.ones((2, 3), np.float32))
            buffer.add(**step, mask=[True, False], first=[True, True])
    assert fuller.state_dict() == saved.state_dict()


@each_kind
def test_a_buffer_that_arrives_in_read_only_memory(kind):
    buffer, parts = fill(kind(2, 4, seed=0), 9), []
    data = pickle.dumps(buffer, 5, buffer_callback=parts.append)
    arrived = pickle.loads(data, buffers=[bytes(part.raw()) for part in parts])
    assert parts
    np.testing.assert_equal(fill(arrived, 2).sample(9), fill(buffer, 2).sample(9))


def test_named_tuples_and_keys_of_any_type_survive_a_pickle(path):
    buffer = ReplayBuffer(1, 4, device=path.device)
    obs = {frozenset([1]): Pair(np.zeros(1), np.ones(1)), np.int64(7): np.zeros(1)}
    buffer.add(obs, [0], [0], obs, [0], [0])
    found = pickle.loads(pickle.dumps(buffer)).sample_sequences(1, 2)["obs"]
    assert list(found) == list(obs)
    assert found[frozenset([1])].right.tolist() == [[1, 0]]


class Rewards(torch.utils.data.Dataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.buffer.sample(16)["reward"]


@pytest.mark.slow
@each_kind
def test_loader_workers_draw_anew_each_epoch(kind):
    buffer = fill(kind(2, 40, seed=0), 40)
    buffer.sample(1)
    loader = torch.utils.data.DataLoader(Rewards(buffer), None, num_workers=2)
    assert len({tuple(batch.tolist()) for _ in range(2) for batch in loader}) == 4


def test_buffers_that_fit_only_one_at_a_time_are_refused(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{3 << 20}\n")
    monkeypatch.setattr(_memory, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    monkeypatch.setattr(_memory, "_claimed", type(_memory._claimed)())
    for _ in range(2):
        garbage = [fill(ReplayBuffer(1, 500), 1, width=1000)]  # 2 MB
        garbage.append(garbage)
        del garbage
    kept = fill(ReplayBuffer(1, 500), 1, width=1000)
    with pytest.raises(MemoryError, match=r"the other buffers.*lower capacity"):
        fill(ReplayBuffer(1, 500), 1, width=1000)
    assert len(kept) == 1


def test_buffers_are_made_and_resized_while_another_thread_counts_their_memory():
    kept, stop = [ReplayBuffer(1, 4) for _ in range(50)], threading.Event()

    def count():
        while not stop.is_set():
            _memory.check_fits("it", 1, "")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as other:
        counting = other.submit(count)
        try:
            for size in range(1, 20_000):
                kept[size % 50] = _memory.zeros((1,), "uint8", None)
                _memory.resize(kept[size % 50], (2,))
        finally:
            stop.set()
            sys.setswitchinterval(interval)
    counting.result()
    assert {len(array) for array in kept} == {2}


def test_a_device_without_float64_stores_float32(monkeypatch):
    monkeypatch.setattr(_store, "has_float64", lambda device: False)
    buffer, doubles = ReplayBuffer(1, 4, device="meta"), np.zeros((1, 3))
    for _ in range(2):
        buffer.add(doubles, doubles, [0.0], doubles, [0], [0])
    assert {buffer.sample(1)[key].dtype for key in ("obs", "action")} == {torch.float32}


def test_a_graph_draws_anew_and_follows_gamma_and_loads():
    captured, eager = (fill(ReplayBuffer(2, 9, n_step=3, device="cpu", seed=0), 9) for _ in "ab")
    with vecprep.use_device_path():
        saved = eager.state_dict()
        captured.sample(1), eager.sample(1)
        with recording(graph := []):
            batch = captured.sample(20)
        for change in (lambda b: None, lambda b: setattr(b, "gamma", 0.5), None):
            for buffer in (captured, eager):
                buffer.load_state_dict(saved) if change is None else change(buffer)
            for launch in graph:
                launch()
            torch.testing.assert_close(batch, eager.sample(20), rtol=0, atol=0)
    eager.n_step = captured.n_step = 3
    eager.n_step = 2
    for change in (
        partial(setattr, captured, "n_step", 2),
        partial(captured.load_state_dict, eager.state_dict()),
    ):
        with pytest.raises(RuntimeError, match="could not follow a change of n_step"):
            change()
    assert captured.n_step == 3


def test_what_cannot_be_captured_raises():
    on_host, unsampled = (fill(PrioritizedReplayBuffer(2, 9, device="cpu"), 3) for _ in range(2))
    new, step = ReplayBuffer(2, 9, device="cpu"), [torch.zeros(2)] * 6
    on_host.sample(1)
    envs = vecprep.wrappers.RecordTransitions(gym.make_vec("CartPole-v1", 2), ReplayBuffer(2, 9))
    envs.reset(), envs.step(np.zeros(2, int))
    with recording([]):
        for call in (
            lambda: envs.step(np.zeros(2, int)),
            lambda: on_host.sample(1),
            lambda: on_host.update_priorities([0], [1]),
        ):
            with pytest.raises(
                RuntimeError, match=r"on the host cannot be captured.*device='cuda'"
            ):
                call()
        with vecprep.use_device_path():
            for call in (lambda: unsampled.sample(1), lambda: new.add(*step)):
                with pytest.raises(RuntimeError, match="once before the capture"):
                    call()


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer, RolloutBuffer])
def test_a_buffer_is_freed_without_the_garbage_collector(path, kind):
    buffer = fill(kind(2, 4, device=path.device), 4)
    if kind is RolloutBuffer:
        buffer.finish(lambda obs: obs[:, 0])
    else:
        buffer.sample(2)
    core = core_of(buffer)
    stores = core.slots.stores.values() if kind is RolloutBuffer else core.rings.stores
    references = [weakref.ref(each) for each in (buffer, core, *stores)]
    gc.disable()
    try:
        del buffer, core, stores
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()


@each_kind
def test_a_bound_step_follows_the_implementation(kind):
    buffer, no = kind(1, 9, device="cpu"), np.zeros(1, bool)
    step = np.zeros(1), np.zeros(1), torch.zeros(1), np.zeros(1), no, no
    for _ in range(2):
        step[2][0] = 0
        buffer.add(*step)
        step[2][0] = np.nan
        with pytest.raises(ValueError, match="must be finite"):
            buffer.add(*step)
        with vecprep.use_device_path():
            buffer.add(*step)  # is left out, since a device cannot raise
        with pytest.raises(ValueError, match="earlier call"):
            len(buffer)
    assert len(buffer) == 2


@pytest.mark.parametrize(
    "make", [lambda: ReplayBuffer(1, 2), lambda: RolloutBuffer(1, 2), PhasicBuffer, demos]
)
def test_assigning_a_constructor_argument_takes_effect_or_raises(make):
    buffer = make()
    for name in inspect.signature(type(buffer).__init__).parameters.keys() - {"self"}:
        if name in ("n_step", "gamma"):
            setattr(buffer, name, 1)
            assert buffer._settings()[name] == 1
        else:
            with pytest.raises(AttributeError):
                setattr(buffer, name, 7)
