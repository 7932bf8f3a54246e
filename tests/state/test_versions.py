"""Files of every format version load for ever. The values follow from the data they saw."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import vecprep
from testing.fuzz.targets import read_states
from testing.subjects import FRAMES, RECIPES, demos
from vecprep import augment, nn, replay, schedules, wrappers
from vecprep._core.layers import is_stateless
from vecprep._persistence.saved import FORMAT_VERSION
from vecprep.state._objects import states_in

FILES = Path(__file__).with_name("files")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return FILES / f"version_{request.param}"


@pytest.fixture
def loaded(folder):
    return partial(load, folder)


def load(folder, name, obj=None):
    obj = RECIPES[name].make() if obj is None else obj
    vecprep.load(obj, folder / f"{name}.safetensors")
    return obj


def moments(stats):
    return stats.mean.tolist(), stats.var.tolist(), stats.count


def test_every_kind_of_object_has_a_file_in_the_current_version():
    files = (FILES / f"version_{FORMAT_VERSION}").iterdir()
    saved = {state["kind"] for file in files for state in states_in(read_states(file)).values()}
    packages = (vecprep, nn, replay, schedules, wrappers)
    public = [getattr(package, name) for package in packages for name in package.__all__]
    kinds = {cls.__name__ for cls in public if hasattr(cls, "_prepare_load")}
    kinds -= {cls.__name__ for cls in public if is_stateless(cls)}
    assert len(kinds) > 10
    assert kinds <= saved


def test_episode_statistics():
    envs = load(FILES / "version_2", "logged")
    assert (list(envs.return_queue), list(envs.length_queue)) == ([2, 2], [2, 2])
    envs.unwrapped.reset()
    assert envs.step(np.zeros(2, int))[1].tolist() == [0, 0]  # the step that resets them


def test_statistics(loaded):
    expected = [5, 2], [25, 1], 2
    assert moments(loaded("moments", vecprep.RunningMeanStd(2))) == expected
    assert moments(loaded("values", vecprep.ValueNormalizer(2)).stats) == expected
    assert moments(loaded("module", nn.Normalize(2)).normalizer.stats) == expected


def test_skrl_scaler():
    scaler = load(FILES / "version_2", "scaler")
    assert scaler.running_mean.tolist() == pytest.approx([10 / 3, 4 / 3])


def test_normalizer(folder):
    normalizer = vecprep.load_normalizer(folder / "normalizer.safetensors")
    result = normalizer.normalize({"robot": (np.array([[10, 99]]), np.array([4])), "id": "same"})
    np.testing.assert_equal(result, {"robot": ([[1, 3]], [-1]), "id": "same"})


def test_rewards_and_discount(loaded):
    scaler = loaded("rewards", vecprep.RewardNormalizer(2))
    assert (moments(scaler.stats), scaler.returns.tolist(), scaler.gamma) == (
        (4, 4, 2),
        [2, 0],
        0.5,
    )
    assert loaded("discount", schedules.AdaptiveDiscount()).gamma == pytest.approx(0.7)


def test_popart(loaded):
    head = loaded("popart", nn.PopArt(2))
    assert head.denormalize(head(torch.ones(1, 2))).item() == pytest.approx(2)
    assert head.normalize(torch.tensor([[10.0]])).item() == pytest.approx(1)


def test_stack(loaded):
    env = loaded("stack")
    assert moments(env.env.obs_rms) == ([1.5], [0.25], 4)
    assert moments(env.return_rms) == (1.25, 0.0625, 4)


@pytest.mark.parametrize(
    ("name", "make"), [("transform", lambda: augment.Crop(2, seed=1)), ("demos", lambda: demos(1))]
)
def test_random_draws_go_on(name, make, loaded):
    use = RECIPES[name].use
    np.testing.assert_equal(use(loaded(name, make())), use(RECIPES[name].used()))


def test_replay(loaded):
    buffer = loaded("replay", replay.ReplayBuffer(2, 8, n_step=2))
    batch = buffer.sample(200)
    rows = zip(batch["obs"]["x"][:, 0], batch["reward"], batch["discount"], strict=True)
    first_env = {(0, 6, 0), (1, 10, 0), (2, 100, 0.5)}
    second_env = {(10, 6, 0.25), (11, 60, 0.25), (12, 100, 0.5)}
    assert set(rows) == first_env | second_env


def test_recorder(loaded):
    buffer = loaded("recorder").buffer
    batch = buffer.sample(4)
    assert (len(buffer), batch["obs"].max(), batch["next_obs"].min()) == (2, 0, 1)


def test_phasic(loaded):
    buffer = loaded("phasic", replay.PhasicBuffer(2))
    assert buffer.add(255 - FRAMES[None], np.ones((1, 2), np.float32))
    np.testing.assert_array_equal(buffer.obs[:, 0], [FRAMES, 255 - FRAMES])
    assert buffer.value_targets.tolist() == [[[0, 1]], [[1, 1]]]


def test_stacked_replay(loaded):
    batch = loaded("stacked").sample(100)
    stacks = np.hstack([batch["obs"], batch["next_obs"]]).tolist()
    assert set(map(tuple, stacks)) == {(0, 1, 1, 2), (1, 2, 2, 3), (2, 3, 3, 4)}


def test_priorities(loaded):
    batch = loaded("prioritised").sample(100, beta=1.0)
    expected = np.where(batch["action"] == 2, 1 / 8, 1)
    np.testing.assert_allclose(batch["weight"], expected, rtol=1e-5)


def test_rollout(loaded):
    buffer = loaded("rollout")
    assert buffer.returns.tolist() == [[1, 2 + 0.5 * 11]]
    assert buffer.advantages.tolist() == [[1 - 0, 7.5 - 10]]


def test_frame_stack(loaded):
    env = loaded("frames")  # saved one step into an episode
    env.unwrapped.reset()
    assert env.step(np.zeros(2, int))[0][0, :, 0, 0, 0].tolist() == [0, 1, 1]
