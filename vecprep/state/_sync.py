"""Merging statistics over torch.distributed."""

import contextlib
import json
import os
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable
from weakref import WeakKeyDictionary

import numpy as np

from vecprep._arrays import tree
from vecprep._arrays.checks import require
from vecprep._core import pooling
from vecprep._persistence.interrupts import all_of, run_atomically
from vecprep._persistence.locks import lock, with_locks
from vecprep.state._objects import Holder, find_objects
from vecprep.stats import Normalizer, RunningMeanStd

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_calls: "WeakKeyDictionary[Any, int]" = WeakKeyDictionary()


@runtime_checkable
class _Learner(Protocol):
    def statistics(self) -> dict[str, RunningMeanStd]: ...


@runtime_checkable
class _Head(_Learner, Protocol):
    def keeping_outputs(self) -> contextlib.AbstractContextManager[None]: ...


def sync(obj: Holder, group: "ProcessGroup | None" = None) -> None:
    """Merge what every rank has seen since the last sync, so that all hold the same statistics.

    The result is that of one process that saw all the data, whether ranks saw unequal amounts or
    nothing. Every rank of the group must call it. The numbers travel in one collective; before it,
    the ranks compare their shapes through the group's store, and all raise if those differ.

    With decay, each rank's new data keep the weight they have on that rank. The statistics from the
    last sync age as on the busiest rank (`decay_per="update"`) or by all ranks' samples
    (`"sample"`). Running returns stay with their rank. In a lone process nothing happens.

    Args:
        obj: A normaliser, a model that holds `nn.Normalize` or `nn.PopArt`, a wrapper stack, or a
            dict of those.
        group: A process group; None is the world.
    """
    found = find_objects(obj, inside_models=True)
    pieces = {name: piece for name, piece in found.items() if isinstance(piece, _Learner)}
    if not pieces:
        raise TypeError(f"the {type(obj).__name__} holds no statistics to sync")
    distributed = require("torch.distributed", "torch")
    if not (distributed.is_available() and distributed.is_initialized()):
        if group is not None or os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError("call torch.distributed.init_process_group before sync")
        return
    group = distributed.group.WORLD if group is None else group
    if distributed.get_rank(group) < 0:
        raise ValueError("this rank is not in the group that it was asked to sync with")
    _agree_on_shapes(pieces, _exchange(_describe(pieces), group))
    statistics = list(_distinct_statistics(pieces).values())
    if not statistics:
        return
    own = [pooling.history(stats) for stats in statistics]
    gathered = _all_gather(np.concatenate(own, axis=-1), group)
    parts = np.split(gathered, np.cumsum([history.shape[-1] for history in own])[:-1], axis=-1)
    tables = [pooling.pool(stats, list(p)) for stats, p in zip(statistics, parts, strict=True)]
    adopted = list(zip(statistics, tables, strict=True))
    with_locks(lambda: _adopt(list(pieces.values()), adopted), writes=True)


def _adopt(pieces: list[_Learner], adopted: list[tuple[RunningMeanStd, np.ndarray]]) -> None:
    for piece in (*reversed(pieces), *(stats for stats, _ in adopted)):
        lock(piece)
    with contextlib.ExitStack() as stack:
        for piece in pieces:
            if isinstance(piece, _Head):
                stack.enter_context(piece.keeping_outputs())
        run_atomically(all_of(*(partial(pooling.adopt, *pair) for pair in adopted)))


def _distinct_statistics(pieces: dict[str, Any]) -> dict[tuple[str, str], RunningMeanStd]:
    """List statistics in an order that all ranks share, those that pieces share only once."""
    found: dict[int, Any] = {}
    for name in sorted(pieces):
        for path, stats in sorted(pieces[name].statistics().items()):
            found.setdefault(id(stats), ((name, path), stats))
    return dict(found.values())


def _describe(pieces: dict[str, Any]) -> dict[str, Any]:
    described: dict[str, Any] = {name: {"statistics": {}} for name in pieces}
    for (name, path), stats in _distinct_statistics(pieces).items():
        per = stats.settings()["decay_per"]
        decay = f" with decay {stats.decay} per {per}" if stats.decay else ""
        described[name]["statistics"][path] = f"shape {stats.shape}{decay}{tree.where(path)}"
    for name, piece in pieces.items():
        if isinstance(piece, Normalizer):  # one that has seen no batch takes the others' shapes
            options = {key: piece.settings()[key] for key in ("channel_axis", "decay", "decay_per")}
            described[name] |= {"options": options, "outline": piece.outline()}
        elif isinstance(piece, _Head):
            # DistributedDataParallel hands out rank 0's head, which fits only rank 0's statistics.
            loaded = any(map(pooling.has_base, piece.statistics().values()))
            advice = "; a PopArt head must be loaded on every rank"
            described[name]["options"] = "statistics to start from" if loaded else f"none{advice}"
    return described


def _agree_on_shapes(pieces: dict[str, Any], ranks: list[dict[str, Any]]) -> None:
    """Raise on every rank if two differ; otherwise give shapes to normalisers that have none."""

    def require_same(what: str, values: dict[int, Any]) -> None:
        first = min(values, default=0)
        for rank, value in values.items():
            if value != values[first]:
                raise ValueError(
                    f"cannot sync: the ranks differ in {what}. "
                    f"Rank {first} has {values[first]}, and rank {rank} has {value}"
                )

    require_same("what they hold", {rank: sorted(held) for rank, held in enumerate(ranks)})
    models = {}
    for name in sorted(pieces):
        held = {rank: described[name] for rank, described in enumerate(ranks)}
        shaped = {rank: own for rank, own in held.items() if own.get("outline", ()) is not None}
        shapes = {rank: sorted(own["statistics"].values()) for rank, own in shaped.items()}
        require_same(name, shapes)
        require_same(name, {rank: own.get("options") for rank, own in held.items()})
        if shaped and isinstance(pieces[name], Normalizer) and not pieces[name].shapes():
            models[name] = next(iter(shaped.values()))
    for name, model in models.items():
        pieces[name].take_outline(model["outline"])


def _exchange(message: Any, group: Any) -> list[Any]:
    """Give every rank's message. A collective would hang or crash on messages of unequal size."""
    from torch.distributed.distributed_c10d import _get_process_group_store

    store, rank = _get_process_group_store(group), group.rank()  # public only since torch 2.9
    call = _calls[group] = _calls.get(group, 0) + 1
    store.set(f"vecprep/{call}/{rank}", json.dumps(message))
    messages = store.multi_get([f"vecprep/{call}/{other}" for other in range(group.size())])
    if call > 1:  # all have written for this call, so all have read the last
        store.delete_key(f"vecprep/{call - 1}/{rank}")
    return [json.loads(text) for text in messages]


def _all_gather(values: np.ndarray, group: Any) -> np.ndarray:
    import torch

    backends = torch.distributed.get_backend_config(group)
    own = torch.from_numpy(values).to(_carrier(backends, group.bound_device_id))
    gathered = own.new_empty((group.size(), *own.shape))
    torch.distributed.all_gather(list(gathered), own, group=group)
    return gathered.cpu().numpy()


def _carrier(backends: str, bound: Any) -> Any:
    """Give a device that a group can send from, by its backends: `"cpu:gloo,cuda:nccl"`."""
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    return "cpu" if "cpu" in kinds else bound or kinds[0]
