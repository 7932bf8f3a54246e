"""Merging statistics over torch.distributed."""

import json
import os
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from vecprep._arrays import nesting, tree
from vecprep._arrays.checks import require
from vecprep._core import HasCore, core_of, pooling, shape_specs
from vecprep._core.moments import MomentsCore
from vecprep._core.normalizer import NormalizerCore
from vecprep._core.rewards import RewardCore
from vecprep._ops.table import WEIGHT
from vecprep._persistence.interrupts import run_atomically
from vecprep._persistence.locks import lock, with_locks
from vecprep._persistence.stateful import kind_of
from vecprep.state._objects import Holder, find_objects

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_calls: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # how often each group has synced

Core: TypeAlias = MomentsCore | NormalizerCore | RewardCore


def sync(obj: Holder, group: "ProcessGroup | None" = None) -> None:
    """Merge what every rank has seen since the last sync, so that all hold the same statistics.

    The result is that of one process that saw all the data, whether ranks saw unequal amounts or
    nothing. Every rank of the group must call it. The numbers travel in one collective; before it,
    the ranks compare their shapes through the group's store, and all raise if those differ.

    With decay, each rank's new data keep the weight they have on that rank. The data from before
    the last sync decay once for each update of the rank that made the most (`decay_per="update"`),
    or once for each sample of any rank (`"sample"`). Running returns stay with their rank. In a
    lone process nothing happens.

    Args:
        obj: A normaliser, a model that holds modules of `vecprep.nn`, a wrapper stack, or a dict
            of those.
        group: A process group; None is the world.
    """
    objects = find_objects(obj, inside_models=True)
    engines = {name: core_of(x) for name, x in objects.items() if isinstance(x, HasCore)}
    cores = {name: core for name, core in engines.items() if isinstance(core, Core)}
    if not cores:
        raise TypeError(f"the {type(obj).__name__} holds no statistics to sync")
    distributed = require("torch.distributed", "torch")
    if not (distributed.is_available() and distributed.is_initialized()):
        if group is not None or os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError("call torch.distributed.init_process_group before sync")
        return
    group = distributed.group.WORLD if group is None else group
    if distributed.get_rank(group) < 0:
        raise ValueError("this rank is not in the group that it was asked to sync with")
    _agree_on_shapes(cores, _exchange(_describe(cores, objects), group))
    statistics = list(_distinct_statistics(cores).values())
    if not statistics:
        return
    own = [pooling.history(moments) for moments in statistics]
    devices = [moments.table.device for moments in statistics]
    gathered = _all_gather(np.concatenate(own, axis=-1), group, devices)
    parts = np.split(gathered, np.cumsum([history.shape[-1] for history in own])[:-1], axis=-1)
    commits = [
        partial(pooling.adopt, moments, pooling.pool(moments, list(histories)))
        for moments, histories in zip(statistics, parts, strict=True)
    ]

    def adopt() -> None:
        for each in (*(objects[name] for name in reversed(cores)), *statistics):
            lock(each)
        # Some modules hold values that follow from their statistics.
        updates = [x._prepare_sync() for x in objects.values() if hasattr(x, "_prepare_sync")]  # noqa: SLF001
        run_atomically(*commits, *updates)

    with_locks(adopt, writes=True)


def _distinct_statistics(cores: dict[str, Core]) -> dict[tuple[str, str], MomentsCore]:
    """List statistics in an order that all ranks agree on, and shared ones only once."""
    found: dict[int, Any] = {}
    for name in sorted(cores):
        for path, moments in sorted(cores[name].statistics().items()):
            found.setdefault(id(moments), ((name, path), moments))
    return dict(found.values())


def _describe(cores: dict[str, Core], objects: dict[str, Any]) -> dict[str, Any]:
    """Return as JSON what the ranks must agree on."""
    described: dict[str, Any] = {name: {"statistics": {}} for name in cores}
    for (name, path), moments in _distinct_statistics(cores).items():
        decay = " with decay {decay} per {decay_per}".format_map(moments.settings())
        shape = f"shape {moments.shape}{decay if moments.decay else ''}{tree.where(path)}"
        described[name]["statistics"][path] = shape
    for name, core in cores.items():
        if isinstance(core, NormalizerCore):  # one that has seen no batch takes the others' shapes
            options = {key: core.settings()[key] for key in ("channel_axis", "decay", "decay_per")}
            spec = nesting.to_json(core.spec) if core.entries else None
            described[name] |= {"options": options, "spec": spec, "keys": core.keys}
        if kind_of(objects[name]) == "PopArt":
            # DistributedDataParallel hands out rank 0's head, which fits only rank 0's statistics.
            loaded = core.statistics()[""].baseline()[WEIGHT].any()
            advice = "; a PopArt head must be loaded on every rank"
            described[name]["options"] = "statistics to start from" if loaded else f"none{advice}"
    return described


def _agree_on_shapes(cores: dict[str, Core], ranks: list[dict[str, Any]]) -> None:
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
    shapeless = []
    for name, core in sorted(cores.items()):
        held = {rank: described[name] for rank, described in enumerate(ranks)}
        shaped = {rank: own for rank, own in held.items() if own.get("spec", ()) is not None}
        shapes = {rank: sorted(own["statistics"].values()) for rank, own in shaped.items()}
        require_same(name, shapes)
        require_same(name, {rank: own.get("options") for rank, own in held.items()})
        if shaped and isinstance(core, NormalizerCore) and not core.entries:
            shapeless.append((core, next(iter(shaped.values()))))
    for core, other in shapeless:
        core.set_shapes(shape_specs.from_json(other["spec"]), tree.check_keys(other["keys"]))


def _exchange(message: Any, group: Any) -> list[Any]:
    """Return every rank's message. A collective would hang or crash on messages of unequal size."""
    from torch.distributed.distributed_c10d import _get_process_group_store

    store, rank = _get_process_group_store(group), group.rank()  # public only since torch 2.9
    call = _calls[group] = _calls.get(group, 0) + 1
    store.set(f"vecprep/{call}/{rank}", json.dumps(message))
    messages = store.multi_get([f"vecprep/{call}/{other}" for other in range(group.size())])
    if call > 1:  # all have written for this call, so all have read the last
        store.delete_key(f"vecprep/{call - 1}/{rank}")
    return [json.loads(text) for text in messages]


def _all_gather(values: np.ndarray, group: Any, devices: list[Any]) -> np.ndarray:
    import torch

    backends = torch.distributed.get_backend_config(group)
    own = torch.from_numpy(values).to(_sending_device(backends, [group.bound_device_id, *devices]))
    gathered = own.new_empty((group.size(), *own.shape))
    torch.distributed.all_gather(list(gathered), own, group=group)
    return gathered.cpu().numpy()


def _sending_device(backends: str, preferred: list[Any]) -> Any:
    """Return a device that a group can send from, by its backends: `"cpu:gloo,cuda:nccl"`."""
    kinds = [pair.partition(":")[0] for pair in backends.split(",")]
    usable = [device for device in preferred if device is not None and device.type in kinds]
    return "cpu" if "cpu" in kinds else [*usable, kinds[0]][0]
