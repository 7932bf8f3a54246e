"""Files past any real size are refused with little memory, by every reader."""

import hashlib
import json
import pickle
import tracemalloc
import zipfile

import pytest
import torch

import vecprep
from tests.state.test_save import Holder, trained
from vecprep.cli import main
from vecprep.state.foreign import _checkpoint, _unpickle


def state_file(text):
    checksum = "sha256:" + hashlib.sha256(text.encode()).hexdigest()
    metadata = {"format": "vecprep", "format_version": "1", "pieces": text, "checksum": checksum}
    header = json.dumps({"__metadata__": metadata}).encode()
    return len(header).to_bytes(8, "little") + header


def refusal(message, call, *args):
    """Return the megabytes that it takes to refuse."""
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            call(*args)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


HEADERS = {
    "name": lambda: json.dumps({"k" * 50_000: {"kind": "X", "l": [{"kind": ""}] * 4000}}),
    "key": lambda: json.dumps({"a": {"kind": "X", "keys": ["k" * 50_000], "entries": [0] * 4000}}),
    "depth": lambda: '{"a":' * 70 + "0" + "}" * 70,
    "values": lambda: "[" + "[]," * 300_000 + "0]",
    "bytes": lambda: '"' + "a" * 9_000_000 + '"',
}


@pytest.mark.parametrize("name", HEADERS)
def test_a_header_past_a_limit(tmp_path, capsys, name):
    (file := tmp_path / "state").write_bytes(state_file(HEADERS[name]()))
    message = "at most 8,000,000 bytes|nested 64 deep"
    assert refusal(message, vecprep.load, vecprep.Normalizer(), file) < 5
    assert refusal(message, vecprep.load_normalizer, file) < 5
    assert main(["inspect", str(file)]) == main(["convert", str(file), str(tmp_path / "out")]) == 1
    assert len(capsys.readouterr().err) < 1000


@pytest.mark.parametrize("content", [{"k" * 501: 0}, [0] * 500_000])
def test_what_could_not_be_loaded_is_not_saved(tmp_path, content):
    with pytest.raises(ValueError, match=r"500 characters|500,000 values"):
        vecprep.save(Holder(content), tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_a_thousand_agents_take_a_small_part_of_the_limits(tmp_path):
    agents = {f"agent_{i}": trained(i) for i in range(1000)}
    vecprep.save(agents, tmp_path / "state")
    assert int.from_bytes((tmp_path / "state").read_bytes()[:8], "little") < 1_000_000
    assert vecprep.load_normalizer(tmp_path / "state", "agent_999").stats.mean == 999


@pytest.mark.parametrize("form", ["pickle", "torch", "old torch", "directory"])
def test_another_librarys_file_of_countless_values(tmp_path, monkeypatch, form):
    monkeypatch.setattr(_unpickle, "MAX_VALUES", 2000)
    monkeypatch.setattr(_checkpoint, "_MAX_DIRECTORY", 20_000)
    file, lists = tmp_path / "file", [[] for _ in range(5000)]
    if form == "pickle":
        file.write_bytes(b"\x80\x04" + b"]" * 1_000_000 + b".")
    elif form == "directory":
        with zipfile.ZipFile(file, "w") as archive:
            for name in range(1000):
                archive.writestr(f"{name}/data.pkl", b"N.")
    else:
        torch.save(lists, file, _use_new_zipfile_serialization=form == "torch")
    assert refusal("lists over .* load it yourself", vecprep.import_normalizer, file) < 2


def test_a_checkpoint_with_a_large_value_is_read(tmp_path):
    statistics = {"running_mean": [10.0], "running_variance": [4.0], "current_count": 100}
    torch.save({"notes": "a" * 5_000_000, "state_preprocessor": statistics}, tmp_path / "file")
    assert vecprep.import_normalizer(tmp_path / "file").stats.mean == 10


def write_pickle(file, form, opcodes):
    if form == "pickle":
        file.write_bytes(b"\x80\x02" + opcodes + b".")
    else:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("archive/data.pkl", b"\x80\x02" + opcodes + b".")
            archive.writestr("archive/version", "3")
    return file


DEEP = {
    "a tuple as a key": b"})" + b"\x85" * 500_000 + b"Ns",  # hashing it overflows the C stack
    "lists": b"]" * 1002 + b"a" * 1001,
    "lists with marks": b"](" * 1001 + b"N" + b"e" * 1001,
    "dicts": b"}K\x00" * 1001 + b"N" + b"s" * 1001,
}


@pytest.mark.parametrize("form", ["pickle", "torch"])
@pytest.mark.parametrize("name", DEEP)
def test_another_librarys_file_that_is_nested_too_deeply(tmp_path, form, name):
    file = write_pickle(tmp_path / "file", form, DEEP[name])
    assert refusal("nested over 1,000 deep", vecprep.import_normalizer, file) < 2


def test_a_torch_file_whose_key_would_be_hashed_for_ever(tmp_path):
    doubling = b"q\x00h\x00\x86"  # key = (key, key)
    file = write_pickle(tmp_path / "file", "torch", b"})" + doubling * 60 + b"Ns")
    assert refusal("tuples repeat", vecprep.import_normalizer, file) < 2


def test_a_long_key_that_many_dicts_share(tmp_path):
    key = "a." + "k" * 100_000
    (file := tmp_path / "file").write_bytes(pickle.dumps([{key: 0} for _ in range(4000)]))
    assert refusal("too large to search", vecprep.import_normalizer, file) < 20


@pytest.mark.parametrize("protocol", range(6))
def test_a_long_list_is_not_a_deep_one(tmp_path, protocol):
    statistics = {"running_mean": [10.0], "running_variance": [4.0], "current_count": 100}
    cycle = ([], 1, 2, 3)
    cycle[0].append(cycle)
    content = {"log": [(t, 0.5) for t in range(1100)], "cycle": cycle, "observation": statistics}
    (tmp_path / "file").write_bytes(pickle.dumps(content, protocol))
    assert vecprep.import_normalizer(tmp_path / "file").stats.mean == 10
