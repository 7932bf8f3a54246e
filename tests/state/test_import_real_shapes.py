"""What published checkpoints hold beside, or in place of, the policy's statistics."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from rl_games.algos_torch.running_mean_std import RunningMeanStd
from skrl.resources.preprocessors.torch import RunningStandardScaler

import vecprep
from vecprep import import_normalizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def moments(library, size):
    ones, count = torch.ones(size), torch.tensor(9.0)
    return {
        "rl_games": {"running_mean": ones, "running_var": ones, "count": count},
        "skrl": {"running_mean": ones, "running_variance": ones, "current_count": count},
        "rsl_rl": {"_mean": ones[None], "_var": ones[None], "_std": ones[None]},
    }[library]


def checkpoint(library, sizes):
    return {
        f"{name}.{key}": value
        for name, size in sizes.items()
        for key, value in moments(library, size).items()
    }


@pytest.mark.parametrize(
    ("library", "policy", "others"),
    [
        ("rl_games", "model.running_mean_std", ["model.value_mean_std", "amp_input_mean_std"]),
        ("rl_games", "running_mean_std", ["reward_mean_std"]),
        ("rl_games", "model.running_mean_std", ["assymetric_vf_nets.model.running_mean_std"]),
        ("skrl", "state_preprocessor", ["value_preprocessor", "amp_state_preprocessor"]),
        ("skrl", "observation_preprocessor", ["state_preprocessor", "value_preprocessor"]),
        ("rsl_rl", "obs_norm_state_dict", ["privileged_obs_norm_state_dict"]),
        ("rsl_rl", "model_state_dict.actor_obs_normalizer", ["rnd_state_dict.state_normalizer"]),
        ("rsl_rl", "student_obs_normalizer", ["teacher_obs_normalizer", "critic_obs_normalizer"]),
    ],
)
def test_the_policys_observations_are_the_default(library, policy, others):
    source = checkpoint(library, {**dict.fromkeys(others, 1), policy: 5})
    assert import_normalizer(source).stats.shape == (5,)


@pytest.mark.parametrize(
    ("library", "name", "what"),
    [
        ("rl_games", "value_mean_std", "values"),
        ("skrl", "value_preprocessor", "values"),
        ("rsl_rl", "critic_obs_normalizer", "a critic"),
        ("rsl_rl", "emp_norm", "rewards"),
    ],
)
def test_anything_else_is_taken_only_by_name(library, name, what):
    source = checkpoint(library, {name: 1})
    with pytest.raises(ValueError, match=f"{what}.*name='{name}'"):
        import_normalizer(source)
    assert import_normalizer(source, name=name).stats.shape == (1,)


def test_two_policies_are_ambiguous_and_two_copies_are_not():
    source = checkpoint("rl_games", {"model.running_mean_std": 2, "running_mean_std": 2})
    assert import_normalizer(source).stats.shape == (2,)
    source["running_mean_std.running_mean"] = torch.zeros(2)
    with pytest.raises(ValueError, match="several normalisers"):
        import_normalizer(source)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (RunningMeanStd((3,)).eval(), "running_var"),
        (RunningStandardScaler(3, device="cpu"), "running_variance"),
    ],
)
def test_an_overflowed_feature_gives_what_its_writer_gives(path, tmp_path, module, name):
    getattr(module, name)[1] = torch.inf
    with pytest.warns(UserWarning, match="overflowed in feature 1,"):
        normalizer = import_normalizer(module.state_dict())
    vecprep.save(normalizer, tmp_path / "file")
    normalizer, batch = vecprep.load_normalizer(tmp_path / "file"), np.float32([[3, 1e30, -2]])
    ours = path.get(normalizer.normalize(path.put(batch)))
    np.testing.assert_allclose(ours, module(torch.from_numpy(batch)), atol=1e-5)
    with warnings.catch_warnings(action="error"):
        assert path.get(normalizer(path.put(batch)))[0, 1] == 0


@pytest.mark.parametrize(
    ("today", "then"),
    [
        (b"numpy.random._pickle\n__randomstate_ctor", b"numpy.random\n__RandomState_ctor"),
        (b"numpy.random.bit_generator\n", b"numpy.random._bit_generator\n"),
        (b"core.multiarray\n", b"core._multiarray_umath\n"),
        (
            b"numpy.random._pickle\n__generator_ctor",
            b"gym.utils.seeding\nRandomNumberGenerator._generator_ctor",
        ),
    ],
)
def test_pickles_with_older_makers(tmp_path, today, then):
    rms = {"mean": np.array([1.0, 2.0]), "var": np.full(2, 4.0), "count": np.float64(100)}
    generators = [np.random.RandomState(0), np.random.default_rng(0)]
    data = pickle.dumps({"obs_rms": rms, "generators": generators}, 3)
    assert today in data or np.__version__ < "2"
    (tmp_path / "file").write_bytes(data.replace(today, then))
    assert import_normalizer(tmp_path / "file", library="sb3").stats.mean.tolist() == [1, 2]


def test_a_torch_checkpoint_may_hold_numpys_generators(tmp_path):
    generators = [np.random.RandomState(0), np.random.default_rng(0)]
    torch.save({"actor": moments("skrl", 2), "generators": generators}, tmp_path / "file")
    assert import_normalizer(tmp_path / "file").stats.shape == (2,)
