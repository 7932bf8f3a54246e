import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from vecprep.envs import make_procgen
from vecprep.envs._procgen import _GAMES
from vecprep.envs._qt import import_envpool, load_qt

STAND_STILL = 4


def play(env, steps=30, **reset_arguments):
    frames = [env.reset(**reset_arguments)[0]]
    for actions in np.random.default_rng(0).integers(15, size=(steps, env.num_envs)):
        frames.append(env.step(actions)[0])
    return np.stack(frames)


def levels(env, resets=20):
    return {int(level) for _ in range(resets) for level in env.reset()[1]["level_seed"]}


@pytest.mark.parametrize("channels_first", [False, True])
def test_it_is_a_vector_env_with_batched_spaces(channels_first):
    env = make_procgen("starpilot", 3, channels_first=channels_first)
    assert isinstance(env, VectorEnv)
    assert env.unwrapped is env
    assert env.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
    assert env.observation_space.shape == ((3, 3, 64, 64) if channels_first else (3, 64, 64, 3))
    assert env.action_space.shape == (3,)
    assert env.reset()[0] in env.observation_space
    frames, *_, info = env.step(torch.as_tensor(env.action_space.sample()))
    assert frames[0] in env.single_observation_space
    assert {value.shape for value in info.values()} == {(3,)}
    assert env.render()[2].shape == (64, 64, 3)
    assert env.render()[2].sum() == frames[2].sum()


@pytest.mark.parametrize("game", _GAMES)
def test_every_game_plays_as_in_envpool(game):
    raw = import_envpool().make_gymnasium(
        f"{game.capitalize()}Hard-v0", num_envs=2, seed=5, channel_first=False
    )
    ours = make_procgen(game, 2, difficulty="hard", seed=5)
    np.testing.assert_array_equal(play(ours, 3), play(raw, 3))


def test_reset_really_reseeds():
    env = make_procgen("starpilot", 4, seed=1, num_threads=2)
    first = play(env)
    assert not np.array_equal(play(env), first)
    assert not np.array_equal(play(env, seed=2), first)
    np.testing.assert_array_equal(play(env, seed=1), first)
    np.testing.assert_array_equal(play(make_procgen("starpilot", 4, num_threads=1), seed=1), first)


def test_seeds_may_be_large_or_one_an_env():
    env = make_procgen("starpilot", 3)
    np.testing.assert_array_equal(play(env, 2, seed=2**63), play(env, 2, seed=2**63))
    first, second, third = env.reset(seed=[7, 8, 7])[1]["level_seed"]
    assert first == third != second


def test_neighbouring_seeds_share_no_env():
    env = make_procgen("maze", 16)
    drawn = [level for seed in range(32) for level in env.reset(seed=seed)[1]["level_seed"]]
    assert len(set(drawn)) == len(drawn)


def test_levels_come_from_the_range_asked_for():
    assert levels(make_procgen("maze", 4, num_levels=3, start_level=10)) == {10, 11, 12}
    beyond = levels(make_procgen("maze", 4, start_level=2**30))
    assert len(beyond) == 80
    assert min(beyond) >= 2**30


def test_a_time_limit_truncates_and_the_next_step_resets():
    env = RecordEpisodeStatistics(make_procgen("maze", 1))
    first, _ = env.reset()
    for _ in range(500):
        final, _, terminated, truncated, infos = env.step([STAND_STILL])
    assert (terminated[0], truncated[0], infos["episode"]["l"][0]) == (False, True, 500)
    np.testing.assert_array_equal(final, first)
    frames, rewards, terminated, truncated, infos = DictInfoToList(env).step([STAND_STILL])
    assert (rewards[0], terminated[0], truncated[0], infos[0]["elapsed_step"]) == (0, 0, 0, 0)
    assert not np.array_equal(frames, final)


def test_a_partial_reset_gives_the_whole_batch_and_overwrites_nothing():
    env, mask = make_procgen("starpilot", 4), np.array([False, True, False, True])
    env.reset()
    before = env.step([STAND_STILL] * 4)[0]
    kept = before.copy()
    frames, info = env.reset(options={"reset_mask": mask})
    np.testing.assert_array_equal((frames != kept).any(axis=(1, 2, 3)), mask)
    np.testing.assert_array_equal(info["_level_seed"], mask)
    np.testing.assert_array_equal(env.reset(options={"reset_mask": [0] * 4})[0], frames)
    assert env.step([STAND_STILL] * 4)[4]["elapsed_step"].tolist() == [2, 1, 2, 1]
    play(env)
    np.testing.assert_array_equal(before, kept)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"game": "pong"}, ValueError, "'starpilot', got 'pong'"),
        ({"difficulty": "medium"}, ValueError, "difficulty"),
        ({"difficulty": "memory"}, ValueError, "of starpilot must be one of .*'extreme', got"),
        ({"num_envs": 0}, ValueError, "num_envs"),
        ({"num_levels": -1}, ValueError, "num_levels"),
        ({"start_level": 2**31}, ValueError, "numbered below"),
        ({"seed": 0.5}, TypeError, "seed"),
        ({"channels_first": 1}, TypeError, "channels_first"),
        ({"num_threads": 0}, ValueError, "num_threads"),
        ({"game": "maze", "difficulty": "exploration", "num_levels": 200}, ValueError, "one fixed"),
        ({"game": "ninja", "difficulty": "exploration", "start_level": 1}, ValueError, "one fixed"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        make_procgen(**{"game": "starpilot", "num_envs": 2, **arguments})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda env: env.step([0]), ValueError, r"shape \(2,\), got \(1,\)"),
        (lambda env: env.step([0, 15]), ValueError, "from 0 to 14"),
        (lambda env: env.step([-1, 0]), ValueError, "from 0 to 14"),
        (lambda env: env.step([0.5, 1]), TypeError, "integers"),
        (lambda env: env.reset(seed=-1), ValueError, "seed"),
        (lambda env: env.reset(seed=[1]), ValueError, "one an env"),
        (lambda env: env.reset(options={"level": 3}), ValueError, "level"),
        (lambda env: env.reset(options={"reset_mask": [True]}), ValueError, "reset_mask"),
        (lambda env: env.reset(seed=1, options={"reset_mask": [1, 0]}), ValueError, "not both"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, message):
    env = make_procgen("starpilot", 2)
    env.reset()
    with pytest.raises(error, match=message):
        call(env)
    assert env.step([0, 0])[4]["elapsed_step"].tolist() == [1, 1]


def test_calls_out_of_order():
    env = make_procgen("starpilot", 2)
    with pytest.raises(ResetNeeded, match="before step"):
        env.step([0, 0])
    env.close()
    with pytest.raises(ClosedEnvironmentError):
        env.reset()


def test_an_interrupt_between_send_and_receive_leaves_no_lag(monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    env = make_procgen("starpilot", 2)
    env.reset()
    with monkeypatch.context() as patch:
        patch.setattr(type(env._pool), "recv", interrupt)
        with pytest.raises(KeyboardInterrupt):
            env.step([0, 0])
    with pytest.raises(ResetNeeded, match="interrupted"):
        env.step([0, 0])
    assert env.reset()[1]["elapsed_step"].tolist() == [0, 0]
    assert env.step([0, 0])[4]["elapsed_step"].tolist() == [1, 1]


def test_a_forked_copy_is_refused_and_does_not_hang():
    env = make_procgen("starpilot", 2)
    env.reset()
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            env.step([0, 0])
        except RuntimeError as error:
            os._exit("before a fork" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.slow
def test_it_works_when_envpool_was_imported_first():
    code = (
        "import envpool, vecprep.envs; print(vecprep.envs.make_procgen('maze', 2).reset()[0].shape)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(2, 64, 64, 3)\n"


def test_a_missing_or_broken_qt_says_what_to_install(tmp_path):
    with pytest.raises(ImportError, match="pip install PyQt5-Qt5"):
        load_qt([tmp_path])
    (tmp_path / "libQt5Gui.so.5").write_text("no library")
    with pytest.raises(ImportError, match="apt install libgl1 libglib2"):
        load_qt([tmp_path])
