"""Replacements for the normalisers of rsl_rl, rl_games and skrl."""

import math
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import torch
from torch import Tensor, distributed
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from vecprep._arrays.backend import is_compiling
from vecprep._arrays.checks import check_float, check_shape
from vecprep._arrays.tree import where
from vecprep._core import core_of, pooling
from vecprep._core.moments import MomentsCore
from vecprep._core.settings import fixed_settings
from vecprep._ops.table import MEAN, VAR, WEIGHT
from vecprep._persistence.interrupts import Commit, all_of, run_atomically
from vecprep._persistence.saved import State
from vecprep.nn._statistics_module import CoreModule, keep_statistics_local
from vecprep.pickles import Lock
from vecprep.stats import Normalizer


class TrainerModule(CoreModule):
    """Learns in vecprep's float64 table, and publishes the result in a trainer's own buffers.

    `forward` reads those buffers alone, so checkpoints, copies and exports need nothing of vecprep.
    What is written into them, as by a broadcast or a target's update, enters the table before use.
    """

    _names: tuple[str, str, str]  # the buffers of the count, the mean and the variance
    __jit_unused_properties__: ClassVar = ["_core", "_moments"]

    def __init__(self, buffers: dict[str, Tensor], shape: Any, channel_axis: int | None = None):
        super().__init__()
        self._normalizer = Normalizer(list(check_shape("size", shape)), channel_axis=channel_axis)
        with torch.inference_mode(False):
            for name, buffer in buffers.items():
                self.register_buffer(name, buffer.detach().clone())
        self._load_buffers()

    @property
    def _moments(self) -> MomentsCore:
        return core_of(self._normalizer).entries[""].moments

    @property
    def _core(self) -> MomentsCore:
        self._take_edits()
        return self._moments

    def _rows(self) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Return the live table, and the count, mean and variance there, each with its buffer."""
        count, mean, var = (getattr(self, name) for name in self._names)
        table = self._moments.table.share(mean.device)
        rows = table[WEIGHT, -1], table[MEAN, :-1].view(mean.shape), table[VAR, :-1].view(var.shape)
        return table, list(zip(rows, (count, mean, var), strict=True))

    def _take_edits(self) -> None:
        """Copy into the table what was written to the buffers, without waiting for a device."""
        table, ((count, given), *rows) = self._rows()
        given, weights = given.to(table.device), table[WEIGHT, :-1]
        per_feature = given * self._moments.values_per_sample
        torch.where(given == count.to(given.dtype), weights, per_feature, out=weights)
        for row, buffer in (count, given), *rows:
            values = buffer.to(table.device)
            torch.where(values == row.to(values.dtype), row, values, out=row)

    def _publish(self) -> None:
        for row, buffer in self._rows()[1]:
            buffer.copy_(row)

    def _load_buffers(self) -> None:
        """Start from the buffers. What all ranks have loaded then counts once in a sync."""
        count, mean, var = (getattr(self, name) for name in self._names)
        mean, var = mean.reshape(self._moments.shape), var.reshape(self._moments.shape)
        self._moments.prepare_assign({WEIGHT: count, MEAN: mean, VAR: var})()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        errors, earlier = args[-1], len(args[-1])
        self._take_edits()
        super()._load_from_state_dict(state_dict, prefix, *args)
        try:
            if len(errors) == earlier and any(prefix + name in state_dict for name in self._names):
                self._load_buffers()
        except ValueError as error:
            errors.append(f"the statistics{where(prefix[:-1])}: {error}")
        if len(errors) > earlier:
            self._publish()  # undoes the load

    @torch.jit.unused
    def _learn(self, x: Tensor, mask: Tensor | None = None) -> None:
        # Outside the graph, where it runs the fused kernels.
        (torch.compiler.disable(self._update) if is_compiling() else self._update)(x, mask)

    def _update(self, x: Tensor, mask: Tensor | None) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise RuntimeError(f"an exported {type(self).__name__} cannot learn: call eval() first")
        with self._moments.lock:
            self._take_edits()
            self._add(x.detach(), mask)
            run_atomically(self._publish)

    def _add(self, x: Tensor, mask: Tensor | None) -> None:
        self._normalizer.update(x, mask)

    def _locks(self) -> tuple[Lock, ...]:
        return (self._moments.lock,)

    def _prepare_sync(self) -> Commit:
        return self._publish

    def _get_state(self) -> State:
        return {"stats": self._core.get_state()}

    def _prepare_load(self, state: State) -> Commit:
        return all_of(self._moments.prepare_load(state["stats"]), self._publish)


class RslRlNormalizer(TrainerModule):
    """Stands in for rsl_rl's `EmpiricalNormalization`: `(x - mean) / (std + eps)`."""

    _names = "count", "_mean", "_var"
    _mean: Tensor
    _var: Tensor
    _std: Tensor
    count: Tensor

    def __init__(self, own: Any) -> None:
        super().__init__(dict(own.named_buffers()), own._mean.shape[1:])  # noqa: SLF001
        self.eps, self.until = own.eps, own.until

    @property
    def mean(self) -> Tensor:
        return self._mean[0].clone()

    @property
    def std(self) -> Tensor:
        return self._std[0].clone()

    def forward(self, x: Tensor) -> Tensor:
        return (x - self._mean).div_(self._std + self.eps)

    def inverse(self, y: Tensor) -> Tensor:
        return y * (self._std + self.eps) + self._mean

    def update(self, x: Tensor) -> None:
        """Learn in `train()`, from the batches of all ranks, until the count reaches `until`."""
        if self.training and (self.until is None or self.count < self.until):
            self._learn(x)

    def _add(self, x: Tensor, mask: Tensor | None) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            return super()._add(x, mask)
        pooling.mark_synced(moments := self._moments)
        super()._add(x, mask)
        own = torch.from_numpy(pooling.delta(moments)).to(x.device)
        deltas = own.new_empty((distributed.get_world_size(), *own.shape))
        distributed.all_gather(list(deltas), own)
        return pooling.add_deltas(moments, list(deltas.cpu().numpy()))

    def _publish(self) -> None:
        super()._publish()
        torch.sqrt(self._var, out=self._std)


class RlGamesNormalizer(TrainerModule):
    """Stands in for rl_games' `RunningMeanStd`: `(x - mean) / sqrt(var + epsilon)`, up to 5."""

    _names = "count", "running_mean", "running_var"
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, own: Any) -> None:
        super().__init__(dict(own.named_buffers()), own.insize, 1 if own.per_channel else None)
        self.insize, self.epsilon = own.insize, own.epsilon
        self.per_channel, self.norm_only = own.per_channel, own.norm_only
        self._shape = list(core_of(self._normalizer).entries[""].broadcast_shape)

    def forward(self, input: Tensor, denorm: bool = False, mask: Tensor | None = None) -> Tensor:
        if self.training and not denorm:
            self._learn(input, None if mask is None else mask.reshape(len(input)) != 0)
        mean = self.running_mean.float().view(self._shape)
        spread = (self.running_var.float().view(self._shape) + self.epsilon).sqrt()
        if denorm:
            return spread * input.clamp(-5.0, 5.0) + mean
        return input / spread if self.norm_only else (input - mean).div_(spread).clamp_(-5.0, 5.0)


@fixed_settings(["size", "device", "epsilon", "clip_threshold"])
class SkrlScaler(TrainerModule):
    """skrl's `RunningStandardScaler` with vecprep's statistics, for an agent's preprocessors.

        out = clip((x - mean) / (std + epsilon), -clip_threshold, clip_threshold)

    Checkpoints load both ways. NaN and inf are not learned, and `vecprep.sync` merges the ranks.

    Args:
        size: The values in a sample: a number, a shape or a space.
        device: None is skrl's default, the GPU if there is one.
        epsilon: Added to the standard deviation.
        clip_threshold: The bound on normalised values, also before the inverse.

    Examples:
        >>> scaler = SkrlScaler(1, "cpu")
        >>> _ = scaler(torch.tensor([[4.0], [5.0]]), train=True)
        >>> scaler.running_mean  # skrl starts with one sample, at 0
        tensor([3.], dtype=torch.float64)
    """

    _names = "current_count", "running_mean", "running_variance"
    running_mean: Tensor
    running_variance: Tensor

    def __init__(
        self, size: Any, device: Any = None, *, epsilon: float = 1e-8, clip_threshold: float = 5.0
    ) -> None:
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        size, full = _width(size), partial(torch.full, dtype=torch.float64, device=device)
        count, mean, var = self._names
        super().__init__({mean: full([size], 0), var: full([size], 1), count: full([], 1)}, size)
        if clip_threshold != math.inf:
            check_float("clip_threshold", clip_threshold, 0, above=True)
        self._epsilon, self._limit = check_float("epsilon", epsilon, 0), clip_threshold

    def _settings(self) -> dict[str, Any]:
        place = {"size": len(self.running_mean), "device": self.running_mean.device}
        return {**place, "epsilon": self._epsilon, "clip_threshold": self._limit}

    def forward(
        self, x: Tensor | None, *, train: bool = False, inverse: bool = False, no_grad: bool = True
    ) -> Tensor | None:
        """Normalise a batch, or do the inverse. With `train`, learn from it first."""
        if x is None:
            return None
        if train:
            self._learn(x)
        x, limit = x.detach() if no_grad else x, self._limit
        mean, std = self.running_mean.float(), self.running_variance.float().sqrt()
        if inverse:
            return std * x.clamp(-limit, limit) + mean
        return (x - mean).div_(std + self._epsilon).clamp_(-limit, limit)


def _width(size: Any) -> int:
    """Return how many columns skrl gives a sample. It keeps a discrete value in one."""
    if isinstance(size, gym.spaces.Dict | gym.spaces.Tuple):
        return sum(map(_width, size.values() if isinstance(size, gym.spaces.Dict) else size))
    if isinstance(size, gym.Space):
        return math.prod(size.shape or ())
    return 0 if size is None else math.prod(check_shape("size", size))


def replace_normalizers(model_or_runner: object) -> int:
    """Swap the normalisers of rsl_rl and rl_games for vecprep's, and return how many there were.

    Each keeps its formula, settings, statistics and `state_dict`, so the trainer's checkpoints and
    its scripts to play and export work as before. Call it before training starts.

    Args:
        model_or_runner: An rsl_rl runner or algorithm, an rl_games agent or player, or a model.

    Examples:
        >>> from rsl_rl.modules import EmpiricalNormalization
        >>> policy = torch.nn.Sequential(EmpiricalNormalization(3), torch.nn.Linear(3, 2))
        >>> replace_normalizers(policy)
        1
    """
    seen: dict[int, Any] = {}  # what each object becomes; one may be held in several places
    swaps: list[Commit] = []

    def visit(holder: Any) -> None:
        attributes = getattr(holder, "__dict__", {})
        for key, child in [*attributes.items(), *attributes.get("_modules", {}).items()]:
            if not (isinstance(child, Module) or key == "alg"):
                continue
            if id(child) not in seen:
                seen[id(child)] = _replacement(child) or child
                if not isinstance(child, torch.jit.ScriptModule):
                    visit(child)
            if seen[id(child)] is not child:
                swaps.append(partial(setattr, holder, key, seen[id(child)]))

    visit(model_or_runner)
    if not any(isinstance(each, TrainerModule) for each in seen.values()):
        raise ValueError(
            f"the {type(model_or_runner).__name__} holds no normaliser of rsl_rl or rl_games. Pass "
            "the runner, agent or model, and turn them on: obs_normalization=True in rsl_rl's "
            "actor and critic, normalize_input or normalize_value in rl_games' config. For skrl, "
            "give SkrlScaler as the agent's observation_preprocessor"
        )
    run_atomically(*swaps)
    for parallel in model_or_runner, *seen.values():
        if isinstance(parallel, DistributedDataParallel):  # which has listed the old buffers
            keep_statistics_local(parallel, "module", parallel.module)
            parallel._assign_modules_buffers()  # noqa: SLF001
    return sum(id(new) != old for old, new in seen.items())


def _replacement(own: Any) -> TrainerModule | None:
    """Know a normaliser by its name and a setting, since rl_games scripts its own."""
    name = own.original_name if isinstance(own, torch.jit.ScriptModule) else type(own).__name__
    if name == "EmpiricalNormalization" and hasattr(own, "until"):
        return RslRlNormalizer(own).train(own.training)
    if name == "RunningMeanStd" and hasattr(own, "norm_only"):
        return RlGamesNormalizer(own).train(own.training)
    return None
