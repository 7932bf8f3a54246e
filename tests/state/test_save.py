"""Files: what is saved under which name, what loads where, and what a bad file does."""

import errno
import json
import os
import pickle
import resource
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from safetensors import safe_open

from vecprep import Normalizer, RewardNormalizer, load, load_normalizer, save, state_dict
from vecprep._persistence.stateful import Stateful
from vecprep.envs import to_sb3
from vecprep.schedules import AdaptiveDiscount
from vecprep.state._objects import find_objects
from vecprep.wrappers import FrameStack, NormalizeObservation, NormalizeReward


class Holder(Stateful):
    def __init__(self, content=None):
        self.content = content

    def _get_state(self):
        return {"content": self.content}

    def _prepare_load(self, state):
        return lambda: setattr(self, "content", state["content"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state.safetensors"


def trained(*values, **options):
    normalizer = Normalizer(**options)
    normalizer.update(np.array(values, float).reshape(len(values), -1))
    return normalizer


def cartpole(count=2):
    return gym.make_vec("CartPole-v1", count, vectorization_mode="sync")


def stack(count=2):
    inner = gym.wrappers.vector.ClipReward(NormalizeObservation(cartpole(count)), 0, 9)
    return gym.vector.VectorWrapper(NormalizeReward(inner))


def play(env, steps, seed):
    env.reset(seed=seed)
    return [env.step(np.ones(env.num_envs, int))[:2] for _ in range(steps)]


ARRAYS = hnp.arrays(
    st.sampled_from(["?", "u1", "i2", ">i4", "u8", "f2", "f4", ">f8"]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
CONTENT = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | ARRAYS.map(np.transpose),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("a/0é", max_size=3), inner),
    max_leaves=12,
)


@given(CONTENT)
def test_any_state_comes_back_as_it_was(file, content):
    save(Holder(content), file)
    load(holder := Holder(), file)
    np.testing.assert_equal(holder.content, content)


def test_keys_that_spell_the_same_path_keep_their_own_arrays(file):
    content = {"a/b": np.zeros(1), "a": {"b": np.ones(1)}}
    save(Holder(content), file)
    load(holder := Holder(), file)
    np.testing.assert_equal(holder.content, content)
    assert holder.content["a/b"].flags.writeable


def test_a_resumed_stack_gives_the_numbers_of_one_that_never_stopped(file):
    original, resumed = stack(), stack()
    play(original, 30, seed=0)
    save(original, file)
    load(resumed, file)
    np.testing.assert_equal(play(resumed, 30, seed=1), play(original, 30, seed=1))


def test_state_moves_between_paths(path, file):
    original, resumed = RewardNormalizer(2, gamma=0.5), RewardNormalizer(2)
    original(path.put([2.0, 6.0]), path.put([False, False]))
    save(original, file)
    load(resumed, file)
    resumed(np.array([1.0, 3.0]), np.array([False, False]))
    assert (resumed.stats.mean, resumed.stats.var, resumed.stats.count) == (4, 4, 4)


@pytest.mark.filterwarnings("ignore:.*normalised twice")
def test_objects_are_named_by_key_and_kind():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict(a=env.observation_space, b=env.observation_space)
    env = gym.wrappers.TransformObservation(env, lambda x: {"a": x, "b": x}, space)
    inner = NormalizeObservation(gym.vector.SyncVectorEnv([lambda: env]), keys="a")
    twice = NormalizeObservation(inner, keys="b")
    objects = find_objects({"train": {"env": stack(), "gamma": AdaptiveDiscount()}, "twice": twice})
    assert list(objects) == [
        "train/env/NormalizeObservation",
        "train/env/NormalizeReward",
        "train/gamma",
        "twice/NormalizeObservation",
        "twice/NormalizeObservation_2",
    ]
    assert objects["twice/NormalizeObservation"] is inner


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (dict, "the dict has no vecprep state"),
        (cartpole, "SyncVectorEnv has no vecprep state"),
        (lambda: {"a": Normalizer(), "step": 3}, "the int named 'step'"),
        (lambda: {"model": torch.nn.Linear(1, 1)}, "its own state_dict"),
        (lambda: {0: Normalizer()}, "non-empty strings"),
        (lambda: {"a/b": Normalizer(), "a": {"b": Normalizer()}}, "share the name 'a/b'"),
        (lambda: Holder(np.ones(1, complex)), "dtype complex128"),
        (lambda: Holder({"__array__": 1}), "reserved"),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(file, make, message):
    file.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=message):
        save(make(), file)
    assert [entry.read_bytes() for entry in file.parent.iterdir()] == [b"old"]


def around_singles(mode, wrapper):
    return NormalizeReward(gym.make_vec("CartPole-v1", 2, mode, wrappers=[wrapper]))


def in_vec_normalize(**options):
    from stable_baselines3.common.vec_env import VecNormalize

    envs = gym.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"})
    return VecNormalize(to_sb3(FrameStack(envs, 2)), **options)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: NormalizeReward(gym.wrappers.vector.NormalizeObservation(cartpole())), "Observ"),
        (lambda: gym.wrappers.vector.NormalizeReward(NormalizeObservation(cartpole())), "Reward"),
        (lambda: around_singles("sync", gym.wrappers.NormalizeObservation), "Observation"),
        (lambda: around_singles("async", gym.wrappers.NormalizeObservation), "Observation"),
        (lambda: in_vec_normalize(norm_obs=False), "VecNormalize"),
        (lambda: in_vec_normalize(norm_reward=False), "VecNormalize"),
    ],
)
def test_saving_beside_another_librarys_normaliser_is_refused(file, make, name):
    (envs := make()).close()
    methods = [envs.state_dict] if isinstance(envs, Stateful) else []
    for call in (lambda: save({"envs": envs}, file), lambda: state_dict(envs), *methods):
        with pytest.raises(ValueError, match=f"{name}.* would be left out.*import_normalizer"):
            call()
    assert not file.exists()


def test_what_loses_nothing_of_another_library_is_allowed(file):
    save(in_vec_normalize(norm_obs=False, norm_reward=False), file)
    play(original := NormalizeReward(cartpole()), 5, seed=0)
    save(original, file)
    load(resumed := around_singles("sync", gym.wrappers.NormalizeObservation), file)
    assert resumed.return_rms.count == 10
    save(resumed.normalizer, file)


def test_a_file_may_hold_more_than_the_target(file):
    play(original := stack(), 10, seed=0)
    save({"env": original, "gamma": AdaptiveDiscount()}, file)
    evaluation, bare, named = NormalizeObservation(cartpole(5)), Normalizer(), Normalizer()
    for target in (evaluation, bare, {"env/NormalizeObservation/normalizer": named}):
        load(target, file)
    for normalizer in (evaluation.normalizer, bare, named, load_normalizer(file)):
        np.testing.assert_array_equal(normalizer.stats.var, original.env.env.env.obs_rms.var)


def test_a_lone_object_takes_the_only_state_that_fits(file):
    save({"actor": trained([1, 2]), "critic": trained([3, 4, 5])}, file)
    load(critic := Normalizer(3), file)
    assert critic.stats.mean.tolist() == [3, 4, 5]
    with pytest.raises(ValueError, match=r"several .* 'actor', 'critic'; .*load\(\{'actor'"):
        load(Normalizer(), file)
    with pytest.raises(ValueError, match=r"cannot load 'actor'.*shape.*cannot load 'critic'"):
        load(Normalizer(7), file)


def test_a_missing_object_is_named_with_what_is_there(file):
    save(NormalizeObservation(cartpole()), file)
    with pytest.raises(ValueError, match="no 'NormalizeReward'; it has 'NormalizeObservation'"):
        load(stack(), file)
    save({"actor": trained(1)}, file)
    with pytest.raises(ValueError, match="no 'critic'; it has 'actor'"):
        load({"critic": Normalizer()}, file)


def test_nothing_loads_unless_everything_does(file):
    save({"a": trained(1), "b": trained(2, clip=3.0)}, file)
    target = {"a": trained(8), "b": trained(9)}
    with pytest.raises(ValueError, match=r"'b'.*clip=3\.0"):
        load(target, file)
    assert [obj.stats.mean.item() for obj in target.values()] == [8, 9]


def test_load_normalizer_brings_its_settings_and_takes_a_name(file):
    objects = {"critic": trained(0, 4, clip=1.5, center=False), "target_critic": trained(7)}
    save(objects | {"gamma": AdaptiveDiscount()}, file)
    assert load_normalizer(file, "critic").normalize([[2.0], [9.0]]).tolist() == [[1.0], [1.5]]
    assert load_normalizer(file, "target").stats.mean == 7
    with pytest.raises(ValueError, match="name one of 'critic', 'target_critic'"):
        load_normalizer(file)
    with pytest.raises(ValueError, match="no normaliser named 'actor'; it has 'critic'"):
        load_normalizer(file, "actor")
    save(AdaptiveDiscount(), file)
    with pytest.raises(ValueError, match="no Normalizer; it has 'AdaptiveDiscount'"):
        load_normalizer(file)


def test_every_cut_and_every_changed_byte_is_noticed(file):
    save(trained(1, 5), file)
    whole, target = file.read_bytes(), trained(9)
    damaged = [whole[:end] for end in range(len(whole))] + [whole + b"\0"]
    damaged += [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for content in damaged:
        file.write_bytes(content)
        with pytest.raises(
            ValueError, match=r"damaged|not a vecprep state|not from vecprep|has format version 3"
        ):
            load(target, file)
    assert target.stats.mean == 9


def test_foreign_and_newer_files_say_so(file):
    save(trained(1), file)
    with safe_open(file, "np") as opened:
        metadata, arrays = opened.metadata(), opened.get_tensors()
    assert json.loads(metadata["pieces"])["Normalizer"]["settings"]["clip"] == 10
    safetensors.numpy.save_file(arrays, file, metadata | {"format_version": "3"})
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        load_normalizer(file)
    safetensors.numpy.save_file(arrays, file)
    with pytest.raises(ValueError, match="a safetensors file, but not a vecprep"):
        load_normalizer(file)
    file.write_bytes(pickle.dumps(trained(1)))
    with pytest.raises(ValueError, match="not a vecprep state file"):
        load_normalizer(file)


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_normalizer(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    for call in (save, load):
        with pytest.raises(IsADirectoryError, match="folder"):
            call(Normalizer(), tmp_path)
        with pytest.raises(ValueError, match="pipe"):
            call(Normalizer(), tmp_path / "pipe")
        with pytest.raises(TypeError, match="expected the path"):
            call(Normalizer(), 3)


def test_a_failed_write_keeps_its_errno(file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write") as caught:
            save(Holder(np.zeros(9000)), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG


def test_folders_are_made_and_links_and_permissions_kept(tmp_path):
    file, link, plain = tmp_path / "a/b/state", tmp_path / "latest", tmp_path / "plain"
    save(trained(1), file)
    plain.touch()
    assert file.stat().st_mode == plain.stat().st_mode
    file.chmod(0o640)
    link.symlink_to(file)
    save(trained(2), link)
    assert link.is_symlink()
    assert (load_normalizer(file).stats.mean, file.stat().st_mode & 0o777) == (2, 0o640)
    assert list(file.parent.iterdir()) == [file]


def test_large_arrays_are_not_copied_to_save_and_are_read_once(file):
    size = 1 << 23
    holder = Holder(np.ones(size, np.uint8))
    tracemalloc.start()
    try:
        save(holder, file)
        assert tracemalloc.get_traced_memory()[1] < 0.1 * size
        load(holder, file)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * size
    finally:
        tracemalloc.stop()


def test_common_slips_are_told_the_way_on(tmp_path):
    path, trained = tmp_path / "lone.safetensors", Normalizer()
    trained.update(np.array([[0.0] * 4, [10.0] * 4]))
    save(trained, path)
    envs = NormalizeObservation(gym.make_vec("CartPole-v1", 2))
    with pytest.raises(TypeError, match=r"load\(envs, path\)"):
        load(path, envs)
    with pytest.raises(ValueError, match=r"load into the NormalizeObservation's \.normalizer"):
        load(envs, path)
    load(envs.normalizer, path)
    assert envs.obs_rms.mean.tolist() == [5] * 4

    path.write_bytes(pickle.dumps({"mean": 0}))
    with pytest.raises(ValueError, match="import_normalizer"):
        load(envs, path)


def test_serving_a_file_without_statistics_is_refused(file):
    batch = np.array([[0.0], [4.0]])
    save({"shapeless": Normalizer(), "nested": Normalizer({"actor": 1})}, file)
    for served in load_normalizer(file, "shapeless"), load_normalizer(file, "nest").select("actor"):
        with pytest.raises(RuntimeError, match="before it had statistics"):
            served(batch)
        served.update(batch)
        assert served(batch + 2).tolist() == [[0], [2]]
    (learning := load_normalizer(file, "shapeless")).unfreeze()
    assert learning(batch).tolist() == [[-1], [1]]
