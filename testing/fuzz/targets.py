"""What is fuzzed. A target makes one damaged file, reads it, and says what became of it."""

import dis
import io
import pickle
import zipfile
from functools import cache
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

import vecprep
from testing.fuzz.mutations import damage_bytes, damage_structure
from testing.subjects import RECIPES, Counter
from vecprep.state import import_normalizer
from vecprep.state._container import StoredArray
from vecprep.state._file import open_states, write_states
from vecprep.state._summary import summarize


def is_refused(function, *args):
    """Only a ValueError counts as a clear error; any other goes on, to be reported as a fault."""
    try:
        function(*args)
    except ValueError:
        return True
    return False


def read_states(file):
    """Return a file's states with their large arrays too."""

    def read(value):
        if isinstance(value, dict):
            return {key: read(child) for key, child in value.items()}
        if isinstance(value, list):
            return [read(child) for child in value]
        return value[...] if isinstance(value, StoredArray) else value

    with open_states(file) as states:
        return read(states)


@cache
def saved(name, file):
    vecprep.save(RECIPES[name].used(), file)
    return file.read_bytes(), read_states(file)


def state_bytes(random, file):
    """Damage that the checksum must catch."""
    name = random.choice(list(RECIPES))
    content, states = saved(name, file)
    file.write_bytes(damage_bytes(content, random))
    if is_refused(vecprep.load, RECIPES[name].make(), file):
        return "refused"
    np.testing.assert_equal(read_states(file), states, "a changed state was accepted")
    return "accepted"


def state_structure(random, file):
    """Damage under a right checksum, which each object's own checks must catch or survive."""
    name = random.choice(list(RECIPES))
    damaged = damage_structure(saved(name, file)[1], random)
    with mock.patch("vecprep.state._file._check_limits"):  # so that the reader meets such files too
        write_states(lambda: damaged, file)
    is_refused(vecprep.load_normalizer, file)
    is_refused(summarize, file)
    stateful = RECIPES[name].used() if random.random() < 0.5 else RECIPES[name].make()
    before = vecprep.state_dict(stateful)
    if is_refused(vecprep.load, stateful, file):
        np.testing.assert_equal(
            vecprep.state_dict(stateful), before, "a refused load changed the object"
        )
        return "refused"
    vecprep.save(stateful, file.with_suffix(".again"))
    try:
        RECIPES[name].use(stateful)
    except (TypeError, ValueError) as error:  # the loaded shapes or dtypes may not be this data's
        if not error_is_ours(error):
            raise
    return "accepted"


def error_is_ours(error):
    """Tell a `raise` in vecprep from what NumPy, Numba or Python raised on its behalf."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and code.co_filename.startswith(vecprep.__path__[0])


@cache
def pickles():
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    nested = gym.spaces.Dict({"x": Counter.observation_space})
    in_dict = gym.wrappers.TransformObservation(Counter(), lambda obs: {"x": obs}, nested)
    sources = [VecNormalize(DummyVecEnv([make])) for make in (Counter, lambda: in_dict)]
    sources.append(gym.wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([Counter])))
    sources.append(sources[-1].obs_rms)
    return [pickle.dumps(source, protocol) for source in sources for protocol in (0, 2, 4, 5)]


def import_outcome(file):
    is_refused(summarize, file)
    return "refused" if is_refused(import_normalizer, file) else "accepted"


def pickle_bytes(random, file):
    file.write_bytes(damage_bytes(random.choice(pickles()), random))
    return import_outcome(file)


def foreign_states():
    ones, count = np.ones(2), np.array(5.0)
    moments = {"mean": ones, "var": ones, "count": count}
    rl_games = {"running_mean": ones, "running_var": ones, "count": count, "per_channel": False}
    rsl_rl = {"_mean": ones[None], "_var": ones[None], "_std": ones[None], "count": count}
    settings = {"clip_obs": 5.0, "clip_reward": 5.0, "epsilon": 1e-8, "norm_obs": True}
    return [
        {"obs_rms": {"a": moments, "b": dict(moments)}, "ret_rms": dict(moments), **settings},
        {"obs_rms": moments, "epsilon": 1e-8, "_update_running_mean": True},
        {"model": {"running_mean_std": {"a": rl_games | {"insize": [2]}}}},
        {"actor": rsl_rl},
        {"emp_norm": rsl_rl},
        {"return_normalizer_state_dict": rsl_rl, "max_abs_return": count},
        {"running_mean": ones, "running_variance": ones, "current_count": count},
    ]


def pickle_structure(random, file):
    """Sound pickles of unsound statistics."""
    state = damage_structure(random.choice(foreign_states()), random)
    file.write_bytes(pickle.dumps(state, random.choice((2, 5))))
    return import_outcome(file)


@cache
def torch_archive():
    state = {f"actor.{key}": torch.ones(1, 2) for key in ("_mean", "_var", "_std")}
    torch.save({"model": state, "best": np.float32(1), "step": 3}, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return stream.getvalue(), {name: archive.read(name) for name in archive.namelist()}


def torch_bytes(random, file):
    """Damage to the archive, or to the pickle inside an archive with right checksums."""
    content, entries = torch_archive()
    if random.random() < 0.3:
        file.write_bytes(damage_bytes(content, random))
    else:
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in entries.items():
                archive.writestr(name, damage_bytes(data, random) if ".pkl" in name else data)
    return import_outcome(file)


TARGETS = (state_bytes, state_structure, pickle_bytes, pickle_structure, torch_bytes)
