"""Unknown, damaged and ambiguous checkpoints, and files that would run code."""

import functools
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from hypothesis import given
from hypothesis import strategies as st

import vecprep
from vecprep.state import import_normalizer
from vecprep.state.foreign._unpickle import unpickle


@pytest.fixture
def file(tmp_path):
    return tmp_path / "checkpoint"


def skrl_state(**changes):
    state = {"running_mean": torch.zeros(2), "running_variance": torch.ones(2)}
    return state | {"current_count": torch.tensor(5.0)} | changes


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


class MarksWhenRestored:
    def __init__(self, marker):
        self.marker = marker

    def __setstate__(self, state):
        os.mkdir(state["marker"])


def old_torch_save(obj, file):
    torch.save(obj, file, _use_new_zipfile_serialization=False)


def pickle_with(protocol):
    return lambda obj, file: file.write_bytes(pickle.dumps(obj, protocol))


@pytest.mark.parametrize("write", [torch.save, old_torch_save, *map(pickle_with, (0, 2, 5))])
@pytest.mark.parametrize("call", ["mkdir", "open", "exec"])
def test_a_file_that_would_run_code_is_refused_and_runs_nothing(file, write, call):
    marker = str(file.with_name("marker"))
    payload = {
        "mkdir": Calls(os.mkdir, marker),
        "open": Calls(open, marker, "w"),
        "exec": Calls(exec, f"open({marker!r}, 'w')"),
    }[call]
    write({"obs_rms": RunningMeanStd(shape=2), "extra": payload}, file)
    with pytest.raises(ValueError, match=f"would run code.*{call}"):
        import_normalizer(file)
    assert not os.path.exists(marker)


def test_a_call_hidden_in_a_harmless_one_is_refused(file):
    marker = file.with_name("marker")
    hidden = pickle.dumps(functools.partial(os.mkdir, str(marker)), 2)
    file.write_bytes(hidden.removesuffix(pickle.STOP) + b")R.")
    with pytest.raises(ValueError, match="would run code"):
        import_normalizer(file)
    assert not marker.exists()
    pickle.loads(file.read_bytes())
    assert marker.exists()


def test_objects_of_unknown_classes_are_never_created(file):
    marker = file.with_name("marker")
    content = {"obs_rms": RunningMeanStd(shape=2), "env": MarksWhenRestored(str(marker))}
    file.write_bytes(pickle.dumps(content))
    assert import_normalizer(file).stats.shape == (2,)
    assert not marker.exists()


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


@given(PLAIN, st.integers(0, 5))
def test_plain_data_reads_as_pickle_reads_it(value, protocol):
    assert unpickle(pickle.dumps([value, value], protocol)) == [value, value]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"weights": 1, "step": 2}, "no statistics of sb3, .*; it has 'weights', 'step'"),
        (torch.nn.BatchNorm1d(2).state_dict(), "no statistics.*'running_mean'"),
        (None, "the NoneType holds no statistics"),
        ({"a": skrl_state(), "b": skrl_state()}, "several normalisers; name one of 'a', 'b'"),
        (skrl_state(running_mean=torch.zeros(3)), r"var must have shape \(3,\)"),
        (skrl_state(running_mean=torch.full((2,), np.nan)), "mean must be finite"),
        (skrl_state(running_variance=-torch.ones(2)), "var must be finite and at least 0"),
        (skrl_state(current_count=torch.tensor(-1)), "count must be"),
        (skrl_state(running_mean="text"), "real numbers"),
        (skrl_state(running_mean=torch.zeros(2, device="meta")), "cannot import"),
        (skrl_state(running_mean=torch.zeros(1).expand(10**12)), "does not hold that many"),
    ],
)
def test_unknown_ambiguous_and_impossible_content(file, source, message):
    with pytest.raises(ValueError, match=message):
        import_normalizer(source)
    torch.save(source, file)
    with pytest.raises(ValueError, match=message.replace("the NoneType", "checkpoint")):
        import_normalizer(file)


def test_wrong_arguments():
    with pytest.raises(ValueError, match=r"no statistics of rsl_rl; it has 'actor \(skrl\)'"):
        import_normalizer({"actor": skrl_state()}, library="rsl_rl")
    with pytest.raises(ValueError, match="library must be one of 'sb3'"):
        import_normalizer(skrl_state(), library="SB3")
    with pytest.raises(ValueError, match="no normaliser named 'critic'; it has 'actor'"):
        import_normalizer({"actor": skrl_state()}, name="critic")
    with pytest.raises(TypeError, match="name must be a string"):
        import_normalizer({"actor": skrl_state()}, name=0)
    with pytest.raises(TypeError, match="clips"):
        import_normalizer(skrl_state(), clips=3)


def zipped(entries):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return stream.getvalue()


def nested_tuple_key(depth):
    """Hashing this key takes 2 ** depth steps."""
    return b"\x80\x04})" + b"q\x00h\x00\x86" * depth + b"K\x01s."


FILES = {
    "empty": (b"", "it is empty"),
    "text": (b"mean,var\n", "starts with b'mean,var"),
    "sb3 model": (zipped({"data": "", "policy.pth": ""}), r"VecNormalize\.save"),
    "npz": (zipped({"mean.npy": ""}), "no torch checkpoint; it has 'mean.npy'"),
    "script": (zipped({"a/data.pkl": "", "a/constants.pkl": ""}), "TorchScript"),
    "inflated": (zipped({"a/data.pkl": bytes(10**6)}), "far more data"),
    "huge length": (b"\x80\x04\x8e" + (2**50).to_bytes(8, "little"), "damaged or cut off"),
    "huge memo": (b"\x80\x04}r\xff\xff\xff\xff.", "it has nothing"),
    "slow hash": (nested_tuple_key(200), "it has nothing"),
    "deep": (b"\x80\x04)" + b"\x85" * 20_000 + b".", "1,000 deep, which no statistics"),
    "loop": (b"\x80\x04]q\x00h\x00a.", "no statistics"),
}


@pytest.mark.parametrize("kind", FILES)
def test_files_that_are_something_else(file, kind):
    content, message = FILES[kind]
    file.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        import_normalizer(file)


def test_one_large_thing_referred_to_many_times(file):
    wide = dict.fromkeys(range(10_000))
    file.write_bytes(pickle.dumps([{"running_mean_std": wide} for _ in range(10_000)]))
    with pytest.raises(ValueError, match="too large to search"):
        import_normalizer(file)
    moments = dict.fromkeys(["mean", "var", "count"], np.ones(1 << 20, bool))
    by_key = dict.fromkeys(range(10_000), moments)
    file.write_bytes(pickle.dumps({"obs_rms": by_key, "clip_obs": 1, "clip_reward": 1}))
    with pytest.raises(ValueError, match="too large to search"):
        import_normalizer(file)


def test_our_own_file_points_to_load_normalizer(file):
    vecprep.save(vecprep.Normalizer(), file)
    with pytest.raises(ValueError, match="load_normalizer"):
        import_normalizer(file)


@pytest.mark.parametrize("write", [torch.save, old_torch_save, pickle_with(4)])
def test_a_file_that_is_cut_off(file, write):
    write({"obs_rms": RunningMeanStd(shape=2), "weights": [0.5] * 9}, file)
    whole = file.read_bytes()
    assert import_normalizer(file).stats.var.tolist() == [1, 1]
    for end in range(20, len(whole), 7):
        file.write_bytes(whole[:end])
        with pytest.raises(ValueError, match="damaged or cut off"):
            import_normalizer(file)


def test_a_changed_number_in_a_torch_file_is_noticed(file):
    torch.save(skrl_state(running_mean=torch.tensor([1.5, 2.5])), file)
    old, new = np.float32([1.5, 2.5]).tobytes(), np.float32([1.5, 3.5]).tobytes()
    file.write_bytes(file.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=r"damaged.*CRC"):
        import_normalizer(file)
