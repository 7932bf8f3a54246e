import copy
import gc
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from numpy.testing import assert_allclose

import vecprep
from testing.paths import PATHS
from testing.scripted_env import scripted
from testing.simulators import (
    Direct,
    ManagerBased,
    ManagerBased2,
    ManiSkill,
    ManiSkillTask,
    Mjlab,
    OwnBox,
    made,
    play,
)
from vecprep.augment import Flip
from vecprep.envs import to_sb3
from vecprep.envs._qt import import_envpool
from vecprep.replay import ReplayBuffer
from vecprep.wrappers import (
    AugmentObservation,
    FlattenObservation,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordTransitions,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*precision lowered")


@pytest.fixture(params=PATHS[1:3], ids=str)
def path(request):
    """Send the stand-ins' tensors the host's way, and a device's."""
    with request.param.active():
        yield


PARTIAL = {
    "manager-based": ManagerBased,
    "manager-based 2.3": ManagerBased2,
    "made": partial(made, ManagerBased),
    "mjlab": Mjlab,
    "maniskill": ManiSkill,
}
ALL = {**PARTIAL, "direct": Direct, "made direct": partial(made, Direct)}
SPELLINGS = {
    "env_ids": lambda ids: {"env_ids": torch.tensor(ids)},
    "list": lambda ids: {"env_ids": ids},
    "slice": lambda ids: {"env_ids": slice(ids[0], ids[-1] + 1)},
    "env_idx": lambda ids: {"options": {"env_idx": torch.tensor(ids)}},
    "reset_mask": lambda ids: {"options": {"reset_mask": np.isin(range(3), ids)}},
    "tensor mask": lambda ids: {"options": {"reset_mask": torch.tensor(np.isin(range(3), ids))}},
}


def each(name, cases):
    return pytest.mark.parametrize(name, cases.values(), ids=cases)


def stack(simulator):
    buffer = ReplayBuffer(3, 50, seed=0)
    frames = FrameStack(RecordTransitions(simulator, buffer), 2)
    return NormalizeReward(NormalizeObservation(frames), gamma=0.5), buffer


def transitions(buffer):
    batch = buffer.sample(400)
    pairs = zip(*(batch[key]["policy"][:, 0].tolist() for key in ("obs", "next_obs")), strict=True)
    return sorted(set(pairs))


def raw(envs, observations):
    return vecprep.normalizer_of(envs).denormalize(observations)["policy"][..., 0].round().tolist()


@pytest.mark.usefixtures("path")
@each("make", ALL)
def test_every_wrapper_takes_a_simulator_as_it_comes(make):
    envs, buffer = stack(simulator := make(lengths=(2, 2, 2)))
    envs.reset(seed=0)
    assert raw(envs, play(envs, 3)[0]) == [[0, 1], [100, 101], [200, 201]]
    observations = play(envs, 1)[0]
    assert raw(envs, observations) == [[0, 0], [100, 100], [200, 200]]
    assert {"policy": observations["policy"].numpy()} in envs.observation_space
    assert envs.action_space.shape == (3, 1)
    assert (envs.return_rms.count, envs.return_rms.mean) == (12, 1.75)  # returns 1, 2.5, 1, 2.5
    # A time limit is a transition only where its final observation is known.
    steps = [(0, 1), (1, 2)] if make is ManiSkill else [(0, 1)]
    assert transitions(buffer) == [(a + i, b + i) for i in (0, 100, 200) for a, b in steps]
    assert envs.unwrapped is simulator.unwrapped
    assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP


@each("make", ALL)
def test_images_of_a_simulator_are_augmented(make):
    simulator, image = make(), torch.arange(75, dtype=torch.uint8).reshape(1, 5, 5, 3)
    simulator.unwrapped.obs_buf["camera"] = image.repeat(3, 1, 1, 1)
    camera = OwnBox((5, 5, 3), "uint8") if make is Mjlab else Box(0, 255, (5, 5, 3), np.uint8)
    owner = simulator if make is ManiSkill else simulator.unwrapped
    owner.single_observation_space.spaces["camera"] = camera
    envs = AugmentObservation(simulator, Flip(p=1.0))
    assert envs.single_observation_space["camera"] == Box(0, 255, (5, 5, 3), np.uint8)
    envs.reset()
    assert (play(envs, 1)[0]["camera"] == image.flip(2)).all()
    assert (simulator.unwrapped.obs_buf["camera"] == image).all()


@pytest.mark.usefixtures("path")
@each("spell", SPELLINGS)
@each("make", PARTIAL)
def test_a_partial_reset_in_any_spelling(make, spell):
    envs, buffer = stack(make(lengths=(99, 99, 99)))
    envs.reset()
    play(envs, 2)
    assert raw(envs, envs.reset(**spell([0]))[0]) == [[0, 0], [101, 102], [201, 202]]
    assert raw(envs, play(envs, 1)[0]) == [[0, 1], [102, 103], [202, 203]]
    assert np.asarray(envs.normalizer.returns).tolist() == [1, 4.25, 4.25]
    assert envs.env.obs_rms["policy"].count == 13
    assert {after - before for before, after in transitions(buffer)} == {1}
    assert len(buffer) == 9


@each("make", PARTIAL)
def test_indices_keep_their_order_and_the_options_stay_the_callers(make):
    envs, options = stack(make())[0], {"env_idx": [2, 0]}
    envs.reset()
    envs.reset(options=options)
    assert envs.unwrapped.last_ids.tolist() == [2, 0]
    assert options == {"env_idx": [2, 0]}


@each("spell", {name: SPELLINGS[name] for name in ("env_ids", "env_idx", "reset_mask")})
def test_a_partial_reset_passes_gymnasiums_wrappers(spell):
    envs = NormalizeReward(gym.vector.VectorWrapper(NormalizeObservation(Mjlab())))
    envs.reset()
    play(envs, 1)
    envs.reset(**spell([1]))
    assert envs.unwrapped.time.tolist() == [1, 0, 1]
    assert vecprep.normalizer_of(envs).stats["policy"].count == 7


def test_indices_reset_gymnasiums_envs_too():
    envs = NormalizeObservation(RecordEpisodeStatistics(scripted([9, 9, 9])))
    envs.reset()
    envs.reset(env_ids=[1])
    assert [env.episodes for env in envs.unwrapped.envs] == [1, 2, 1]
    envs.reset(options={"env_idx": 7})  # theirs is an option for each single env
    assert [env.episodes for env in envs.unwrapped.envs] == [2, 3, 2]
    assert envs.obs_rms.count == 7


@pytest.mark.parametrize("make", [Mjlab, ManiSkill])
def test_a_simulator_that_is_told_not_to_reset(make):
    envs, buffer = stack(make(auto_reset=False))
    assert envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED
    envs.reset()
    for _ in range(4):
        timed_out = play(envs, 1)[3]
        if timed_out.any():  # its own buffer, which the reset clears
            envs.reset(options={"reset_mask": timed_out})
    assert transitions(buffer)[:5] == [(0, 1), (1, 2), (100, 101), (101, 102), (102, 103)]
    assert np.asarray(envs.normalizer.returns).tolist() == [0, 1, 6.125]
    assert envs.env.obs_rms["policy"].count == 3 + 12 + 3


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ({"env_ids": [0, 3]}, ValueError, "env_ids must be from 0 to 2, got 3"),
        ({"env_ids": torch.tensor([-1])}, ValueError, "from 0 to 2, got -1"),
        ({"options": {"env_idx": torch.tensor([7])}}, ValueError, "env_idx must be from 0 to 2"),
        ({"env_ids": [0.5]}, ValueError, "integers"),
        ({"env_ids": [[0]]}, ValueError, "integers"),
        ({"env_ids": "all"}, TypeError, "env_ids"),
        ({"env_ids": [0], "options": {"reset_mask": [0, 1, 0]}}, ValueError, "different envs"),
        ({"options": {"reset_mask": [0, 2, 1]}}, ValueError, "not indices"),
    ],
)
@pytest.mark.parametrize("make", [Mjlab, ManiSkill])
def test_a_bad_partial_reset_changes_nothing(make, how, error, message):
    envs = stack(make())[0]
    envs.reset()
    play(envs, 1)
    before = vecprep.state_dict(envs)
    with pytest.raises(error, match=message):
        envs.reset(**how)
    assert vecprep.state_dict(envs) == before
    assert envs.unwrapped.time.tolist() == [1, 1, 1]


@each("spell", SPELLINGS)
def test_a_simulator_without_partial_resets_refuses_them(spell):
    envs = stack(made(Direct))[0]
    envs.reset()
    play(envs, 1)
    with pytest.raises(ValueError, match="Direct has no partial reset"):
        envs.reset(**spell([0]))
    assert envs.unwrapped.time.tolist() == [1, 1, 1]
    envs.reset(**spell([0, 1, 2]))
    assert envs.unwrapped.time.tolist() == [0, 0, 0]


def test_a_partial_reset_does_not_skip_a_wrapper_that_changes_observations():
    envs = NormalizeReward(gym.wrappers.TransformObservation(ManagerBased(), dict, None))
    envs.reset()
    with pytest.raises(ValueError, match="cannot pass TransformObservation"):
        envs.reset(env_ids=[0])


def test_gymnasiums_native_env_refuses_a_partial_reset_in_any_spelling():
    envs = NormalizeReward(NormalizeObservation(gym.make_vec("CartPole-v1", 2)))
    envs.reset()
    envs.step(np.zeros(2, int))
    for how in {"env_ids": [0]}, {"options": {"reset_mask": np.array([True, False])}}:
        with pytest.raises(ValueError, match=r'restarts every env.*vectorization_mode="sync"'):
            envs.reset(**how)
    assert (envs.env.obs_rms.count, np.asarray(envs.normalizer.returns).tolist()) == (4, [1, 1])
    envs.reset(options={"reset_mask": np.array([True, True])})
    assert (envs.env.obs_rms.count, np.asarray(envs.normalizer.returns).tolist()) == (6, [0, 0])


@pytest.mark.parametrize(
    ("read", "obeys"),
    [
        (lambda options: options.get("level"), False),
        (lambda options: options["reset_mask"], True),
        (lambda options: options.pop("reset_mask", None), True),
        (lambda options: {**options}["reset_mask"], True),
        (lambda options: pickle.loads(pickle.dumps(options))["reset_mask"], True),
    ],
)
def test_an_env_that_never_reads_the_mask_has_no_partial_reset(read, obeys):
    class Mine(CartPoleVectorEnv):
        def reset(self, *, seed=None, options=None):
            self.mask = options and read(options)
            return super().reset(seed=seed)

    envs = FrameStack(NormalizeReward(Mine(2)), 2)
    envs.reset(env_ids=[0, 1])
    if obeys:
        envs.reset(env_ids=[0])
        assert envs.unwrapped.mask.tolist() == [True, False]
    else:
        with pytest.raises(ValueError, match="Mine has no partial reset"):
            envs.reset(env_ids=[0])
        with pytest.raises(gym.error.ResetNeeded):
            envs.step(np.zeros(2, int))


def test_forwarding_is_of_one_stack_and_finds_attributes_that_are_set_later():
    envs = stack(Mjlab())[0]
    envs.unwrapped.late, envs.unwrapped._private, envs.unwrapped.training = 1, 2, 3
    assert envs.late == 1
    assert not any(hasattr(envs, name) for name in ("_private", "training"))
    assert not hasattr(type(envs), "device")
    assert not hasattr(FrameStack.__new__(FrameStack), "device")  # as during unpickling
    with pytest.raises(AttributeError, match="has no training: call vecprep"):
        _ = envs.training
    with pytest.raises(AttributeError, match="'NormalizeReward' object has no attribute 'absent'"):
        _ = envs.absent


@each("make", ALL)
def test_attributes_lead_to_the_simulator(make):
    envs = stack(make())[0]
    assert (str(envs.device), envs.max_episode_length, envs.num_envs) == ("cpu", 99, 3)
    envs.unwrapped.time = torch.ones(3)
    assert envs.time is envs.unwrapped.time
    assert envs.render_mode is None
    assert not hasattr(envs, "obs_buf")  # it would be raw
    assert not hasattr(NormalizeReward(scripted([2])), "device")
    envs.close()
    assert envs.unwrapped.was_closed


def test_a_wrappers_own_attributes_come_before_the_simulators():
    class Placed:
        device = "mixin"

    class Mine(NormalizeReward, Placed):
        pass

    assert Mine(Mjlab()).device == "mixin"
    envs = NormalizeReward(Mjlab())
    envs.device = "own"
    assert (envs.device, envs.unwrapped.device) == ("own", "cpu")


def test_a_stack_on_a_simulator_is_saved_and_pickled(tmp_path):
    envs, fresh = stack(Mjlab())[0], stack(Mjlab())[0]
    envs.reset()
    play(envs, 4)
    vecprep.save(envs, tmp_path / "state")
    vecprep.load(fresh, tmp_path / "state")
    fresh.unwrapped.time[:] = envs.unwrapped.time
    twin = pickle.loads(pickle.dumps(envs))
    expected, *others = [play(each, 2) for each in (envs, fresh, twin)]
    for other in others:
        assert_allclose(other[0]["policy"], expected[0]["policy"])
        assert_allclose(other[1], expected[1])


def test_the_batched_space_of_isaac_labs_direct_envs_is_mended():
    assert NormalizeReward(Direct()).observation_space == Dict(policy=Box(-np.inf, np.inf, (3, 1)))


@pytest.mark.parametrize(
    ("env_ids", "times"),
    [
        (torch.tensor([2], dtype=torch.int32), [1, 1, 0]),
        (slice(0, None, 2), [0, 1, 0]),
        (slice(-1), [0, 0, 1]),
        (slice(None), [0, 0, 0]),
        (None, [0, 0, 0]),
    ],
)
def test_env_ids_come_first_as_in_isaac_lab(env_ids, times):
    envs = stack(made(ManagerBased))[0]
    envs.reset()
    play(envs, 1)
    envs.reset(env_ids, seed=0)
    assert envs.unwrapped.time.tolist() == np.asarray(envs.normalizer.returns).tolist() == times
    with pytest.raises(ValueError, match="env_ids must list integers"):
        envs.reset(0)  # meant as a seed


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("kind", [ManagerBased, Direct])
def test_isaac_labs_final_observations_count_once_though_they_stay_in_its_extras(kind):
    envs, buffer = stack(made(kind, lengths=(3, 99, 99), compute_final_obs=True))
    envs.reset()
    assert raw(envs, play(envs, 3)[4]["final_obs"])[0] == [2, 3]
    play(envs, 2)
    assert envs.env.obs_rms["policy"].count == 6 * 3 + 1
    assert (len(buffer), transitions(buffer)[:4]) == (15, [(0, 1), (1, 2), (2, 3), (100, 101)])
    assert envs.unwrapped.extras["final_obs"]["policy"].tolist() == [[3], [103], [203]]


@pytest.mark.parametrize(
    "wrap", [NormalizeObservation, partial(FrameStack, size=2), FlattenObservation, to_sb3]
)
def test_a_direct_env_that_declares_wrong_spaces_is_told_which_setting(wrap):
    with pytest.raises(ValueError, match=r"'policy'.* \(1,\).* cfg.observation_space .*\(4,\)"):
        wrap(NormalizeReward(made(Direct, observation_space=4))).reset()
    with pytest.raises(ValueError, match=r"'critic'.* cfg.state_space "):
        wrap(Direct(state_space=2)).reset()


def test_wrong_spaces_matter_only_where_they_are_used():
    simulator = Direct()
    simulator.obs_buf["critic"] = torch.zeros(3, 2)
    with pytest.raises(ValueError, match=r"'critic'.* \(2,\).* cfg.state_space "):
        NormalizeObservation(simulator).reset()
    NormalizeObservation(simulator, keys="policy").reset()
    NormalizeReward(Direct(observation_space=4)).reset()


def test_a_wrapper_that_is_dropped_leaves_its_env_open():
    env = scripted([2])
    with pytest.raises(ValueError, match="size"):
        FrameStack(env, 0)
    copy.copy(NormalizeReward(env))
    gc.collect()
    assert not env.closed


def test_a_single_env_is_refused_with_advice_that_works():
    env = gym.make("CartPole-v1")
    with pytest.raises(TypeError, match=r"SyncVectorEnv\(\[lambda: env\]\)"):
        FrameStack(env, 2)
    assert FrameStack(SyncVectorEnv([lambda: env]), 2).reset()[0].shape == (1, 2, 4)
    with pytest.raises(TypeError, match="ManiSkillVectorEnv"):
        FrameStack(ManiSkillTask(), 2)


@pytest.mark.slow
def test_asynchronous_pools_are_refused():
    from ale_py.vector_env import AtariVectorEnv

    pool = import_envpool().make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)
    for env in pool, gym.vector.VectorWrapper(pool), AtariVectorEnv("pong", 2, batch_size=1):
        with pytest.raises(ValueError, match="without batch_size"):
            NormalizeReward(env)
