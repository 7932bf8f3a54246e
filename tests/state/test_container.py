"""The file's format, against the safetensors library."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import vecprep
from tests.state.test_save import ARRAYS, Holder
from vecprep._persistence import blocks
from vecprep.state import _container


@given(st.dictionaries(st.text("ab/é", min_size=1, max_size=3), ARRAYS), st.integers(1, 30))
def test_each_reads_what_the_other_wrote(tmp_path, arrays, block):
    with pytest.MonkeyPatch.context() as patch, (tmp_path / "ours").open("wb") as file:
        patch.setattr(blocks, "BLOCK_ELEMENTS", block)
        _container.write(file, {}, "", {name: array.T for name, array in arrays.items()})
    theirs = safetensors.numpy.load_file(tmp_path / "ours")
    np.testing.assert_equal(theirs, {name: array.T for name, array in arrays.items()})
    safetensors.numpy.save_file(theirs, tmp_path / "theirs")
    with (tmp_path / "theirs").open("rb") as file:
        stored = _container.find_arrays(file, _container.read_header(file)[1])
        np.testing.assert_equal({name: array[...] for name, array in stored.items()}, theirs)


@given(hnp.array_shapes(min_side=0, max_dims=4), st.integers(1, 40), st.booleans())
def test_a_stored_array_is_copied_into_a_view_block_by_block(tmp_path, shape, block, as_tensor):
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    target = np.full([size + 1 for size in shape], -1.0)
    view = target[tuple(map(slice, shape))]
    safetensors.numpy.save_file({"a": values}, tmp_path / "file")
    with pytest.MonkeyPatch.context() as patch, (tmp_path / "file").open("rb") as file:
        patch.setattr(blocks, "BLOCK_ELEMENTS", block)
        stored = _container.find_arrays(file, _container.read_header(file)[1])["a"]
        blocks.copy_saved(torch.from_numpy(view) if as_tensor else view, stored)
    np.testing.assert_array_equal(view, values)
    assert np.count_nonzero(target >= 0) == values.size


def test_tensors_are_written_as_they_are_and_bfloat16_as_float32(tmp_path):
    values = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    vecprep.save(Holder([values, values.bfloat16()]), tmp_path / "file")
    vecprep.load(holder := Holder(), tmp_path / "file")
    for array in holder.content:
        np.testing.assert_array_equal(array, values.detach().numpy(), strict=True)


def test_a_header_that_no_reader_would_take_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(_container, "_MAX_HEADER", 1000)
    with pytest.raises(ValueError, match="names and settings"):
        vecprep.save(Holder("a" * 1000), tmp_path / "file")
    assert not list(tmp_path.iterdir())
