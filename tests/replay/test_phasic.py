import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vecprep.replay import PhasicBuffer

STEPS, ENVS = 4, 3


def rollout(number):
    """Frames that spell out their (rollout, time, env), and targets that do the same."""
    time, env = np.meshgrid(range(STEPS), range(ENVS), indexing="ij")
    frames = np.stack([np.full_like(time, number), time, env], -1).astype(np.uint8)
    return frames, (100 * number + 10 * time + env).astype(np.float32)


def filled(path, count=2, size=2, **options):
    buffer = PhasicBuffer(size, device=path.device, seed=0, **options)
    for number in range(count):
        buffer.add(*path.put(rollout(number)))
    return buffer


def test_cooldown_lies_between_phases_and_the_cap_ends_them(path):
    buffer = PhasicBuffer(2, cooldown=3, max_phases=2, device=path.device)
    phases = {}
    for number in range(20):
        if buffer.add(*path.put(rollout(number))):
            phases[number] = path.get(buffer.obs)[:, 0, 0, 0].tolist()
            buffer.end_phase()
    assert phases == {1: [0, 1], 6: [5, 6]}
    assert (buffer.phases, len(buffer)) == (2, 0)


def test_properties_are_views_and_add_copies(path):
    buffer = PhasicBuffer(3, device=path.device)
    frames, targets = path.put(rollout(7))
    buffer.add({"pixels": frames}, targets)
    frames[...] = 0
    stored = path.get(buffer.obs)["pixels"]
    assert stored.dtype == np.uint8
    np.testing.assert_array_equal(stored, rollout(7)[0][None])
    buffer.value_targets[...] = 5
    assert (path.get(next(buffer.minibatches(1))["value_targets"]) == 5).all()


@given(st.integers(1, 3), st.integers(1, 10), st.booleans())
def test_an_epoch_gives_every_step_once_with_its_extras(path, count, segments, flat):
    buffer = filled(path, count, size=3)
    codes = np.stack([rollout(number)[1] for number in range(count)])
    strided = np.stack([codes, -codes]).transpose(1, 2, 3, 0)
    extras = {"logits": torch.from_numpy(strided).requires_grad_(), "more": {"a": codes}}
    batches = [path.get(batch) for batch in buffer.minibatches(segments, extras=extras, flat=flat)]
    assert all(len(batch["obs"]) == segments * STEPS for batch in batches[:-1])
    for batch in batches:
        expected = batch["obs"] @ [100, 10, 1]
        np.testing.assert_array_equal(batch["value_targets"], expected)
        np.testing.assert_array_equal(batch["logits"][:, 1], -expected)
        np.testing.assert_array_equal(batch["more"]["a"], expected)
    seen = np.concatenate([batch["value_targets"] for batch in batches])
    assert sorted(seen) == sorted(codes.flat)
    assert (np.diff(seen.reshape(-1, STEPS)) == 10).all() != flat


SHAPES = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=4)


@given(SHAPES, st.integers(1, 4), st.booleans(), st.integers(0, 3))
def test_rollouts_of_any_sizes_keep_every_step(path, shapes, segments, flat, copied_at):
    buffer = PhasicBuffer(len(shapes), device=path.device, seed=0)
    for phase in (shapes, shapes[::-1]):
        rollouts = [100 * n + 10 * np.indices(s)[0] + np.indices(s)[1] for n, s in enumerate(phase)]
        for number, codes in enumerate(rollouts):
            if number == copied_at:
                buffer = pickle.loads(pickle.dumps(buffer))
            obs = {"pair": np.stack([codes, -codes], -1).astype(np.int16)}
            assert buffer.add(*path.put((obs, np.float32(codes)))) == (number == len(phase) - 1)
        held = [code for codes in rollouts for code in codes.flat]
        assert path.get(buffer.value_targets).ravel().tolist() == held
        extras = {"double": 2 * buffer.value_targets}
        batches = list(map(path.get, buffer.minibatches(segments, extras=extras, flat=flat)))
        for batch in batches:
            np.testing.assert_array_equal(-2 * batch["obs"]["pair"][:, 1], batch["double"])
        assert sorted(np.concatenate([batch["value_targets"] for batch in batches])) == sorted(held)
        whole = {column[0]: column for codes in rollouts for column in codes.T.tolist()}
        for batch in () if flat else batches:
            codes = batch["value_targets"].tolist()
            found = [whole[code] for code in codes if code in whole]
            assert codes == [code for segment in found for code in segment]
            assert len(found) == segments or batch is batches[-1]
        buffer.end_phase()


def test_unequal_rollouts_take_little_more_than_their_size_and_a_refusal_keeps_them(monkeypatch):
    sizes = [514, 518, 512, 530, 516, 520, 514, 524]
    frames = np.ones((5000, 1, 32, 32, 3), np.uint8)
    buffer = PhasicBuffer(len(sizes) + 1)
    tracemalloc.start()
    for size in sizes:
        buffer.add(frames[:size], np.ones((size, 1)))
    taken = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert taken < 1.1 * (sum(sizes) + 518) * frames[0].nbytes
    before = buffer.state_dict()
    monkeypatch.setattr("vecprep.replay._storage.memory.available_bytes", lambda *_: 2 * taken)
    with pytest.raises(MemoryError, match="lower rollouts_per_phase"):
        buffer.add(frames, np.ones((5000, 1)))
    with pytest.raises(ValueError, match="saved shapes are damaged"):
        buffer.load_state_dict({**before, "held": 2})
    assert buffer.state_dict() == before
    assert buffer.add(frames[:500], np.ones((500, 1)))


def order(buffer):
    return [batch["value_targets"].tolist() for batch in buffer.minibatches(1)]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_copies_and_loads_carry_on_alike(path, count):
    buffer = filled(path, cooldown=1)
    assert order(buffer) != order(buffer)
    buffer.end_phase()
    for number in range(count):
        buffer.add(*rollout(number))
    loaded = PhasicBuffer(2, cooldown=1)
    loaded.load_state_dict(buffer.state_dict())
    results = []
    for twin in (loaded, copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer)), buffer):
        due = [twin.add(*rollout(number)) for number in range(count, 3)]
        results.append((due, twin.phases, order(twin)))
    assert results[0][0][-1]
    assert all(result == results[0] for result in results)


def test_the_store_is_never_copied_whole():
    frames, targets = np.ones((16, 8, 64, 64, 3), np.uint8), np.ones((16, 8), np.float32)
    buffer = PhasicBuffer(16)
    buffer.add(frames, targets)
    next(buffer.minibatches(1))
    tracemalloc.start()
    while not buffer.add(frames, targets):
        pass
    for flat in (False, True):
        for _ in buffer.minibatches(2, flat=flat, extras={"again": buffer.obs[..., ::-1]}):
            pass
    buffer.end_phase()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * frames.nbytes


def test_meta_tensors():
    buffer = PhasicBuffer(1, device="meta")
    buffer.add(torch.empty(4, 3, 5, device="meta"), torch.empty(4, 3, device="meta"))
    batch = next(buffer.minibatches(2, extras={"logits": buffer.obs}))
    assert batch["obs"].is_meta
    assert batch["logits"].shape == (8, 5)


def test_bad_calls_change_nothing(path):
    buffer = filled(path, 1)
    frames, targets = rollout(1)
    before = buffer.state_dict()
    with pytest.raises(ValueError, match=r"value_targets must have shape \(4, 3, \.\.\.\)"):
        buffer.add(frames, targets.T)
    with pytest.raises(TypeError, match=r"obs must have dtype uint8.*got float64"):
        buffer.add(frames / 255, targets)
    with pytest.raises(ValueError, match=r"extras\['logits'\] must have shape \(1, 4, 3"):
        buffer.minibatches(1, extras={"logits": np.zeros((12, 5))})
    with pytest.raises(ValueError, match="cannot use the name 'obs'"):
        buffer.minibatches(1, extras={"obs": buffer.obs})
    with pytest.raises(ValueError, match="segments must be at least 1"):
        buffer.minibatches(0)
    with pytest.raises(ValueError, match="rollouts_per_phase=5"):
        buffer.load_state_dict(PhasicBuffer(5).state_dict())
    with pytest.raises(ValueError, match="saved obs is damaged"):
        buffer.load_state_dict({**before, "held": 2})
    assert buffer.state_dict() == before


def test_calls_out_of_order(path):
    buffer = filled(path)
    with pytest.raises(ValueError, match=r"call end_phase\(\)"):
        buffer.add(*rollout(2))
    batches = buffer.minibatches(1)
    buffer.end_phase()
    with pytest.raises(ValueError, match="has ended"):
        next(batches)
    for call in (buffer.end_phase, lambda: buffer.minibatches(1), lambda: PhasicBuffer().obs):
        with pytest.raises(ValueError, match="empty"):
            call()


def test_a_phase_too_large_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"needs 76\.4 TiB \(84,000,000,000,000 bytes\)"):
        PhasicBuffer(10**12).add(*rollout(0))
