"""A normaliser as a layer of the model."""

from typing import TYPE_CHECKING, Any, Self, Unpack

import torch

from vecprep._batch import tree
from vecprep._batch.backend import Batch
from vecprep._batch.stateful import Commit, State, get_state, prepare_load
from vecprep._batch.types import BatchT
from vecprep.nn._statistics_module import StatisticsModule
from vecprep.stats import Normalizer, RunningMeanStd
from vecprep.stats.normalizer import NormalizerOptions, Shape


class Normalize(StatisticsModule):
    """A `Normalizer` that travels with the model: it learns in `train()` and not in `eval()`.

    Its statistics are in the model's `state_dict()`, follow `.to(device)`, and stay float64 under
    `.half()` and autocast. Each rank of DistributedDataParallel keeps its own until `vecprep.sync`.
    In `eval()` it exports through `torch.export` and ONNX.

    Args:
        shape: The shape of one sample, or dicts and tuples of shapes.
        **normalizer_options: Those of `Normalizer`.

    Examples:
        >>> policy = torch.nn.Sequential(Normalize(3), torch.nn.Linear(3, 2))
        >>> _ = policy(torch.tensor([[1.0, 2.0, 3.0], [3.0, 2.0, 1.0]]))
        >>> policy.state_dict()["0.mean"]
        tensor([2., 2., 2.], dtype=torch.float64)
    """

    def __init__(self, shape: Shape, **normalizer_options: Unpack[NormalizerOptions]) -> None:
        super().__init__()
        if shape is None:
            raise ValueError("a module needs its shape: pass that of one sample")
        self.normalizer = Normalizer(shape, **normalizer_options)

    @classmethod
    def from_normalizer(cls, normalizer: Normalizer) -> Self:
        """Make a module that shares a normaliser. Call `eval()` on it unless it should learn."""
        if not isinstance(normalizer, Normalizer):
            raise TypeError(f"expected a Normalizer, got {type(normalizer).__name__}")
        if normalizer.stats is None:
            raise ValueError("the normalizer has no shape yet: give it shape= or a first batch")
        module = cls(())
        module.normalizer = normalizer
        return module

    if TYPE_CHECKING:

        def __call__(self, x: BatchT, update: bool = True) -> BatchT: ...  # noqa: D102

    def forward(self, x: BatchT, update: bool = True) -> BatchT:
        """Normalise a batch; in `train()`, learn from it first unless `update` is False."""
        return self._output(self.normalizer.run(x, self.training and update))

    def denormalize(self, x: BatchT) -> BatchT:
        """Turn normalised values back, with no clipping."""
        return self._output(self.normalizer.denormalize(x))

    def freeze(self, features: Any = None) -> None:
        """Stop learning even in `train()`; see `Normalizer.freeze`."""
        self.normalizer.freeze(features)

    def unfreeze(self) -> None:
        """Learn all features again."""
        self.normalizer.unfreeze()

    def extra_repr(self) -> str:
        """Give the shapes, for printing the model."""
        shapes = self.normalizer.shapes()
        return str(shapes.get("", shapes))

    def _output(self, batch: Batch) -> Batch:
        if self._probe.dtype.itemsize == 4 or self.normalizer.scaling.dtype != "float32":
            return batch
        entries = self.normalizer.shapes()
        return tree.map_leaves(lambda p, x: self._like_module(x) if p in entries else x, batch)

    def statistics(self) -> dict[str, RunningMeanStd]:
        """Internal: give the statistics by path."""
        return self.normalizer.statistics()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        frozen = torch.tensor(self.normalizer.frozen, device=self._probe.device)
        destination[f"{prefix}frozen"] = frozen

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        rest, error_messages = dict(state_dict), args[-1]
        frozen, errors = rest.pop(f"{prefix}frozen", False), len(error_messages)
        super()._load_from_state_dict(rest, prefix, *args)
        if frozen and len(error_messages) == errors:
            self.freeze()

    def _get_state(self) -> State:
        return {"normalizer": get_state(self.normalizer)}

    def _prepare_load(self, state: State) -> Commit:
        return prepare_load(self.normalizer, state["normalizer"])
