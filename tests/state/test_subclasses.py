"""What users build on top: subclasses with slots, cycles or an env, and objects named twice."""

import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest

import vecprep
from tests.replay.test_buffer import fill
from tests.state.test_memory import ENVS, SIZE, STEPS, add, peak
from tests.state.test_save import Holder, cartpole, play, trained
from vecprep import augment, nn, schedules
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers import NormalizeObservation, RecordTransitions


class Slotted:
    __slots__ = ()

    def fill(self):
        self.bonus = [self]
        return self


class Hindsight(Slotted, ReplayBuffer):
    __slots__ = ("bonus", "unset")


class Rollout(Slotted, RolloutBuffer):
    __slots__ = ("bonus", "unset")


class Statistics(Slotted, vecprep.Normalizer):
    __slots__ = ("bonus", "unset")


class Flip(Slotted, augment.Flip):
    __slots__ = ("bonus", "unset")


class Discount(Slotted, schedules.AdaptiveDiscount):
    __slots__ = ("bonus", "unset")


class Observing(Slotted, NormalizeObservation):
    __slots__ = ("bonus", "unset")


class Module(Slotted, nn.Normalize):
    __slots__ = ("bonus", "unset")


OBJECTS = [lambda: fill(Hindsight(2, 9), 3), lambda: Rollout(2, 9), Statistics, Flip, Discount]
OBJECTS += [lambda: Module(2)]
each_copy = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)


@each_copy
@pytest.mark.parametrize("make", [*OBJECTS, lambda: Observing(gym.make_vec("CartPole-v1", 2))])
def test_slots_are_copied(make, duplicate):
    original = make().fill()
    twin = duplicate(original)
    assert twin.bonus[0] is twin
    assert copy.copy(original).bonus is original.bonus
    assert not hasattr(twin, "unset")
    assert vecprep.state_dict(twin) == vecprep.state_dict(original)


@each_copy
@pytest.mark.parametrize("start", range(5))
def test_objects_that_know_their_wrappers_are_copied_from_any_of_them(duplicate, start):
    buffer, normalizer = Hindsight(2, 9), Statistics()
    inner = RecordTransitions(gym.make_vec("CartPole-v1", 2), buffer)
    buffer.envs = normalizer.envs = inner.envs = outer = Observing(
        gym.vector.VectorWrapper(inner), normalizer=normalizer
    )
    play(outer, 3, seed=0)
    outer.envs = outer
    twin = duplicate([buffer, normalizer, inner, outer, {"buffer": buffer}][start])
    envs = (twin["buffer"] if start == 4 else twin).envs
    assert envs is not outer
    assert envs.env.env.buffer.envs is envs.normalizer.envs is envs.env.env.envs is envs
    np.testing.assert_equal(play(envs, 3, seed=1), play(outer, 3, seed=1))
    assert vecprep.state_dict(envs) == vecprep.state_dict(outer)


@each_copy
def test_a_transform_that_knows_its_holder_is_copied(duplicate):
    flip = Flip()
    flip.holder = augment.Compose(flip)
    twin = duplicate(flip)
    assert twin.holder.transforms[0] is twin


@pytest.mark.parametrize("make", OBJECTS)
def test_the_env_that_an_object_knows_is_not_saved_or_loaded_with_it(make):
    obj = make()
    obj.env = envs = NormalizeObservation(cartpole())
    state = vecprep.state_dict({"it": obj})
    play(envs, 5, seed=0)
    vecprep.load_state_dict({"it": obj}, state)
    vecprep.load_state_dict(obj, state)
    assert (list(state["pieces"]), envs.obs_rms.count) == (["it"], 12)


def test_what_a_subclass_adds_to_its_state_dict_is_not_left_out():
    class Counting(ReplayBuffer):
        def state_dict(self):
            return super().state_dict() | {"goals": 3}

    buffer = Counting(2, 9)
    assert buffer.state_dict()["goals"] == 3
    for holder in (buffer, RecordTransitions(cartpole(), buffer)):
        with pytest.raises(TypeError, match=r"Counting\.state_dict adds would be left out"):
            vecprep.state_dict(holder)


def recorded(buffer):
    recorders = {name: RecordTransitions(cartpole(ENVS), buffer) for name in ("train", "demos")}
    return {"buffer": buffer, **recorders}


def test_a_buffer_named_thrice_is_stored_and_loaded_once(tmp_path):
    add(buffer := ReplayBuffer(ENVS, STEPS), STEPS)
    run, resumed, file = recorded(buffer), recorded(ReplayBuffer(ENVS, STEPS)), tmp_path / "state"
    vecprep.save(run, file)
    assert file.stat().st_size < 1.1 * SIZE
    assert peak(vecprep.state_dict, run) < 1.1
    assert peak(vecprep.load, resumed, file) < 1.1
    apart = {
        "buffer": ReplayBuffer(ENVS, STEPS),
        "demos": recorded(ReplayBuffer(ENVS, STEPS))["demos"],
    }
    vecprep.load(apart, file)
    vecprep.load(alone := ReplayBuffer(ENVS, STEPS), file)
    for loaded in (resumed["buffer"], apart["buffer"], apart["demos"].buffer, alone):
        assert loaded.state_dict() == buffer.state_dict()


def test_a_shared_normaliser_is_stored_once_and_needs_no_name(tmp_path):
    shared, file = trained([1.0] * 2000, [3.0] * 2000), tmp_path / "state"
    vecprep.save(shared, file)
    size = file.stat().st_size
    vecprep.save(dict.fromkeys("abc", shared), file)
    assert file.stat().st_size < 1.1 * size
    assert vecprep.load_normalizer(file).stats.mean[0] == 2


def test_the_owners_of_a_stored_array_each_get_their_own(tmp_path):
    vecprep.save(Holder([np.zeros(3)] * 100), tmp_path / "state")
    vecprep.load(holder := Holder(), tmp_path / "state")
    for array in holder.content:
        array += 1
    np.testing.assert_array_equal(holder.content, np.ones((100, 3)))


@pytest.mark.parametrize("steps", [3, 4])
def test_one_object_takes_two_states_only_if_they_are_equal(tmp_path, steps):
    """Releases up to 0.2.0 stored an object once for each name."""
    saved = {"a": fill(ReplayBuffer(2, 9, seed=0), 3), "b": fill(ReplayBuffer(2, 9, seed=0), steps)}
    vecprep.save(saved, tmp_path / "state")
    twice = dict.fromkeys("ab", ReplayBuffer(2, 9))
    if steps == 3:
        vecprep.load(twice, tmp_path / "state")
    else:
        with pytest.raises(ValueError, match="named twice, with two different states"):
            vecprep.load(twice, tmp_path / "state")
    assert len(twice["a"]) == (len(saved["a"]) if steps == 3 else 0)
