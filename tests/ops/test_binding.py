"""Bound steps take what the checks would, and nothing else."""

import numpy as np
import pytest
import torch

from vecprep import Normalizer
from vecprep._ops.binding import StepCache, guarded
from vecprep.augment import Flip

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)


def test_each_kind_of_argument_is_bound_once():
    cache, bound = StepCache(), []

    def make_step(x):
        bound.append(x)
        return guarded(lambda x: "ran", x)

    x = np.zeros((4, 4))
    kinds = [x, x[:2], x.T, x.astype("f4"), {"a": x}, {"b": x}, (x,), torch.zeros(4, 4)]
    for kind in kinds:
        assert cache.lookup(kind) is None
        assert cache.bind(make_step, kind) == "ran"
    assert [cache.lookup(kind) for kind in kinds] == ["ran"] * len(kinds)
    assert len(bound) == len(kinds)
    assert cache.last(x) is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make", [lambda: torch.eye(4).to_sparse_csr(), lambda: torch.nested.nested_tensor([[1.0], []])]
)
def test_a_tensor_without_strides_passes_through(make):
    batch = {"image": IMAGES, "graph": make()}
    for call in (Normalizer(keys="image"), lambda x: Flip()(x, keys="image")):
        assert call(batch)["graph"] is call(batch)["graph"] is batch["graph"]


def test_an_array_subclass_is_told_apart_by_its_shape():
    view, flip = type("View", (np.ndarray,), {}), Flip(1.0)
    flip({"a": IMAGES, "b": np.zeros((4, 2)).view(view)})
    flipped = flip({"a": IMAGES, "b": IMAGES.view(view)})
    np.testing.assert_array_equal(flipped["b"], IMAGES[:, :, ::-1])


def test_a_plain_batch_may_be_named_by_its_empty_path():
    np.testing.assert_array_equal(Flip(1.0)(IMAGES, keys=[""]), IMAGES[:, :, ::-1])
