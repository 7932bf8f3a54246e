"""A normaliser as a layer of the model."""

from typing import TYPE_CHECKING, Any, Self, Unpack

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_compiling

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch
from vecprep._arrays.checks import check_bool
from vecprep._arrays.types import AnyBatch, ArrayLike, BatchT
from vecprep._core import core_of
from vecprep._core.normalizer import NormalizerCore
from vecprep._core.options import NormalizerOptions, Shape
from vecprep._core.settings import fixed_settings, refused
from vecprep._persistence.interrupts import Commit
from vecprep._persistence.saved import State
from vecprep._persistence.stateful import get_state, prepare_load
from vecprep.nn._statistics_module import StatisticsModule
from vecprep.stats import Normalizer, RunningMeanStd


@fixed_settings(NormalizerOptions.__annotations__)
class Normalize(StatisticsModule):
    """A `Normalizer` that travels with the model: it learns in `train()` and not in `eval()`.

    Its statistics are in the model's `state_dict()` and `buffers()`, follow `.to(device)`, and stay
    float64 under `.half()` and autocast. Each rank of DistributedDataParallel keeps its own until
    `vecprep.sync`. In `eval()` it exports through `torch.export`, ONNX and TorchScript.

    Args:
        shape: The shape of one sample, or dicts and tuples of shapes.
        learn_in_forward: False learns in `update` alone, so that repeated epochs do not count.
        **normalizer_options: Those of `Normalizer`.

    Examples:
        >>> policy = torch.nn.Sequential(Normalize(3), torch.nn.Linear(3, 2))
        >>> _ = policy(torch.tensor([[1.0, 2.0, 3.0], [3.0, 2.0, 1.0]]))
        >>> policy.state_dict()["0.mean"]
        tensor([2., 2., 2.], dtype=torch.float64)
    """

    learn_in_forward = True
    _learner = None  # a switch that a captured CUDA graph reads in place of `training`
    dtype = refused("dtype", "pass it to the constructor, or cast the module with to()")
    frozen = refused("frozen", "call freeze() or unfreeze(), and read normalizer.frozen")
    shape = refused("shape", "make a new one for another")

    def __init__(
        self,
        shape: Shape,
        *,
        learn_in_forward: bool = True,
        **normalizer_options: Unpack[NormalizerOptions],
    ) -> None:
        super().__init__()
        if shape is None:
            raise ValueError("a module needs its shape: pass that of one sample")
        self.normalizer = Normalizer(shape, **normalizer_options)
        self.learn_in_forward = learn_in_forward

    @classmethod
    def from_normalizer(cls, normalizer: Normalizer, *, learn_in_forward: bool = True) -> Self:
        """Make a module that shares a normaliser. Call `eval()` on it unless it should learn."""
        if not isinstance(normalizer, Normalizer):
            raise TypeError(f"expected a Normalizer, got {type(normalizer).__name__}")
        if normalizer.stats is None:
            raise ValueError("the normalizer has no shape yet: give it shape= or a first batch")
        module = cls((), learn_in_forward=learn_in_forward)
        module.normalizer = normalizer
        return module

    if TYPE_CHECKING:

        def __call__(self, x: BatchT, update: bool = True) -> BatchT: ...
        def forward(self, x: BatchT, update: bool = True) -> BatchT: ...
        def denormalize(self, x: BatchT) -> BatchT: ...

    else:  # TorchScript reads these annotations, and only the branch that is meant for it

        def forward(self, x: Tensor, update: bool = True) -> Tensor:
            """Normalise a batch; in `train()`, learn from it first unless `update` is False."""
            if torch.jit.is_scripting():
                return self._scripted(x, "", False)
            return self._run(x, self.learn_in_forward and update, False)

        def denormalize(self, x: Tensor) -> Tensor:
            """Turn normalised values back, with no clipping."""
            if torch.jit.is_scripting():
                return self._scripted(x, "", True)
            return self._run(x, False, True)

    def update(self, batch: AnyBatch, mask: ArrayLike | None = None) -> None:
        """In `train()`, learn from a batch, or from where `mask` is True."""
        if not (is_compiling() or _is_tracing()):
            self._core.update(batch, mask, None, self._learner or self._new_learner())
        elif self.training:
            self._check_export(True)
            self._core.update(batch, mask)

    def freeze(self, features: Any = None) -> None:
        """Stop learning even in `train()`; see `Normalizer.freeze`."""
        self.normalizer.freeze(features)

    def unfreeze(self) -> None:
        """Learn all features again."""
        self.normalizer.unfreeze()

    def extra_repr(self) -> str:
        """Return the shapes, for printing the model."""
        shapes = self._core.shapes()
        return str(shapes.get("", shapes))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "learn_in_forward" and check_bool(name, value) != self.learn_in_forward:
            for moments in self._core.statistics().values():
                moments.table.order.refuse_change(name, "use train() and eval()")
        super().__setattr__(name, value)
        if name == "normalizer":
            vars(self).pop("_learner", None)
        elif name == "training" and self._learner is not None:
            self._learner.set(bool(value))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_learner"}

    def _new_learner(self) -> Any:
        vars(self)["_learner"] = learner = self._core.new_learner(bool(self.training))
        return learner

    @property
    def _core(self) -> NormalizerCore:
        return core_of(self.normalizer)

    def _settings(self) -> dict[str, Any]:
        return {"normalizer": self.normalizer}

    def _output_dtype(self) -> torch.dtype:
        """Follow `.half()` or `.double()`, so that the next layer can take the output."""
        own = super()._output_dtype()
        return self._probe.dtype if own is torch.float32 else own

    def _run(self, x: Batch, may_learn: bool, inverse: bool) -> Batch:
        core, learn, user = self.normalizer._core, may_learn and self.training, None  # noqa: SLF001
        if is_compiling() or _is_tracing():
            self._check_export(learn)
            if torch.jit.is_tracing():
                return self._map(lambda path, leaf: self._traced(leaf, path, inverse), x)
        elif may_learn:
            user = self._learner or self._new_learner()
        x = core.denormalize(x) if inverse else core.run(x, learn, None, None, user)
        if self._probe.dtype is torch.float32:
            return x
        dtype = self._output_dtype()
        return self._map(lambda _, leaf: leaf.to(dtype) if torch.is_tensor(leaf) else leaf, x)

    def _map(self, function: Any, batch: Batch) -> Batch:
        """Change the entries that are normalised."""
        paths = self._core.shapes()
        return tree.map_leaves(lambda p, leaf: function(p, leaf) if p in paths else leaf, batch)

    def __prepare_scriptable__(self) -> Self:
        stats = self.normalizer.stats
        if not isinstance(stats, RunningMeanStd):
            if not isinstance(stats, dict) or stats != tree.flatten(stats):
                raise TypeError(
                    "torch.jit.script takes a Normalize of one tensor or of a flat dict with "
                    "string keys; export other nestings with torch.jit.trace or torch.export"
                )
            # TorchScript gives `forward` one signature, and looks it up on the instance.
            self._takes_dicts = True  # or it would reuse what it compiled for tensors
            if type(self).forward is Normalize.forward:
                vars(self)["forward"] = self._forward_dict
        self._check_export(self.training and self.learn_in_forward)
        return super().__prepare_scriptable__()

    def _forward_dict(self, x: dict[str, Tensor], update: bool = True) -> dict[str, Tensor]:
        if not torch.jit.is_scripting():
            return self._run(x, self.learn_in_forward and update, False)
        result = x.copy()
        for key in self._terms:
            result[key] = self._scripted(x[key], key, False)
        return result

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
