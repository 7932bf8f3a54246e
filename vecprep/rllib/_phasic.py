"""Phasic Policy Gradient: an auxiliary phase between PPO's updates."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from vecprep._arrays import tree
from vecprep._arrays.backend import Batch, to_numpy
from vecprep._arrays.checks import check_float, check_int, leaves_of
from vecprep._persistence.interrupts import Commit
from vecprep.replay import PhasicBuffer
from vecprep.rllib import _ray
from vecprep.rllib._augment import Augmentation, AugmentBatch
from vecprep.rllib._ray import Columns
from vecprep.rllib._run import Callback, Run, refuse_assignment

_LOSSES = ("auxiliary_value_loss", "clone_loss")


class PhasicCallback(Callback):
    """Turn PPO into Phasic Policy Gradient.

    Each learner keeps the observations and value targets of its batches. After so many it fits the
    critic to them, and holds the policy to what it gave before, by the loss

        (value(augmented) - target)^2 / 2 + clone_weight * KL(before(clean) || policy(augmented))

    The two terms are logged as `auxiliary_value_loss` and `clone_loss`.

    Args:
        iterations_per_phase: How many of PPO's train batches make a phase due.
        epochs: The passes through them in a phase.
        minibatch_size: The most rows in one step of a learner.
        clone_weight: How firmly the policy is held.
        transform: What augments the frames in a phase, as for `AugmentCallback`. The config's seed
            repeats its draws, and the order of the rows.
        cooldown: How many train batches to leave out after each phase.
        max_phases: After this many phases, free the memory and go on as PPO.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = PPOConfig().callbacks(PhasicCallback.of(iterations_per_phase=16))
    """

    _state_name = "PhasicCallback"

    def __init__(
        self,
        *,
        iterations_per_phase: int = 32,
        epochs: int = 6,
        minibatch_size: int = 1024,
        clone_weight: float = 1.0,
        transform: Augmentation | None = None,
        cooldown: int = 0,
        max_phases: int | None = None,
    ) -> None:
        super().__init__()
        self._size = check_int("iterations_per_phase", iterations_per_phase, 1)
        self._epochs = check_int("epochs", epochs, 1)
        self._minibatch_size = check_int("minibatch_size", minibatch_size, 1)
        self._clone_weight = check_float("clone_weight", clone_weight, 0)
        self._augment = None if transform is None else AugmentBatch(transform, None)
        self._cooldown = check_int("cooldown", cooldown, 0)
        self._limit = math.inf if max_phases is None else check_int("max_phases", max_phases, 0)
        self._phases = self._batches = 0  # the batches of this phase; negative during a cooldown
        self._losses: dict[str, list[float]] = {}

    def _start(self, run: Run) -> None:
        algorithm = run.algorithm
        if not (run.family("PhasicCallback") == "PPO" and algorithm.config.use_critic):
            raise ValueError(
                f"PhasicCallback trains PPO's critic, which this {type(algorithm).__name__} lacks: "
                "remove it, or use PPO with use_critic=True"
            )
        nodes = _ray.on_learners(algorithm, lambda learner: learner.node)
        _ray.on_learners(algorithm, partial(_join_learner, self._size, self._augment, nodes))
        # PPO sends the weights to its runners, and evaluates, only after this call.
        _ray.surround(algorithm.learner_group, "update", self._update)

    def _on_learners(self, method: Callable[..., Any], *args: Any) -> list[Any]:
        return _ray.on_learners(self._run.algorithm, lambda each: method(each.vecprep_phase, *args))

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = update(*args, **kwargs)
        has_phases_left = self._phases < self._limit
        keeps = has_phases_left and 0 <= self._batches < self._size
        counts = self._on_learners(Phase.finish_update, keeps)
        if has_phases_left:
            self._batches += 1
            if self._batches >= self._size:
                self._run_phase(counts)
        return results

    def _run_phase(self, counts: list[dict[str, int]]) -> None:
        algorithm = self._run.algorithm
        seed = algorithm.config.seed
        seed = None if seed is None else [seed, self._phases]
        for module_id in sorted(set(counts[0]).intersection(*counts)):
            rows = [each[module_id] for each in counts]
            # Learners average their gradients, so all must take the same number of steps.
            steps = math.ceil(max(rows) / self._minibatch_size)
            plan = module_id, self._epochs, steps, sum(rows) / len(rows), self._clone_weight, seed
            self._losses[module_id] = np.mean(self._on_learners(Phase.fit, *plan), 0).tolist()
        self._phases, self._batches = self._phases + 1, -self._cooldown
        self._on_learners(Phase.clear, self._phases >= self._limit)

    def _learn(self, result: dict[str, Any]) -> None:
        result.setdefault("vecprep", {})["phases"] = self._phases
        for module_id in result.get("learners", {}).keys() & self._run.algorithm.config.policies:
            # Tune's CSV takes its columns from the first result, so they are always there.
            losses = self._losses.pop(module_id, (math.nan, math.nan))
            result["learners"][module_id].update(zip(_LOSSES, losses, strict=True))

    def _get_state(self) -> dict[str, Any]:
        shares = self._on_learners(Phase.copy_rows)
        return {"phases": self._phases, "place": self._batches, "learners": shares}

    def _prepare_load(self, state: Mapping[str, Any]) -> Commit:
        phases = check_int("the saved count of phases", state["phases"], 0)
        place = check_int("the saved place in the phase", state["place"], -(2**62))
        shares: dict[str, list[Batch]] = {}
        for saved in state["learners"]:
            for module_id, rows in saved.items():
                leaves_of("the saved batches", rows["obs"], (len(rows["value_targets"]),))
                shares.setdefault(module_id, []).append(rows)

        def commit() -> None:
            self._on_learners(Phase.clear, True)
            batches = min(place, self._size) if phases < self._limit else 0
            for module_id, saved in shares.items():
                for index in range(batches):  # split anew, since the number of learners may differ
                    parts = [_part(rows, index, batches) for rows in saved]
                    self._on_learners(Phase.take_share, module_id, parts)
            self._phases, self._batches = phases, place

        return commit


refuse_assignment(PhasicCallback, *PhasicCallback.__init__.__kwdefaults__ or ())


def _part(rows: Batch, index: int, parts: int) -> Batch:
    count = len(rows["value_targets"])
    start, stop = (count * each // parts for each in (index, index + 1))
    return tree.map_leaves(lambda _, leaf: leaf[start:stop], rows)


def _join_learner(size: int, augment: Any, nodes: list[str], learner: Any) -> None:
    phase = learner.vecprep_phase = Phase(learner, size, augment, nodes)
    # Right after the targets are made, and so before an `AugmentBatch`.
    connectors = _ray.learner_pipeline(learner).connectors
    last = _ray.advantage_estimators(learner, "auxiliary phase")[-1]
    connectors.insert(connectors.index(last) + 1, phase)


class Phase(_ray.ConnectorV2):
    """One learner's stored batches and its part in a phase. As a connector it changes nothing."""

    def __init__(self, learner: Any, size: int, augment: Any, nodes: list[str]) -> None:
        super().__init__()
        self._learner, self._size, self._augment, self._nodes = learner, size, augment, nodes
        self._latest: dict[str, Any] = {}
        self.buffers: dict[str, PhasicBuffer] = {}
        for module_id in filter(self._trains, learner.module.keys()):
            space = learner.module[module_id].observation_space
            if self._augment and (why := self._augment.try_on(module_id, space, learner.device)):
                raise ValueError(why)

    def _trains(self, module_id: str) -> bool:
        learner = self._learner
        if not (module_id in learner.module and learner.should_module_be_updated(module_id)):
            return False
        if learner.module[module_id].is_stateful():
            raise ValueError(
                f"PhasicCallback shuffles single steps, but module {module_id!r} is recurrent: "
                "remove one of them; stacked frames also give a module some memory"
            )
        return isinstance(learner.module[module_id].unwrapped(), _ray.ValueFunctionAPI)

    def _value_normalizer(self, module_id: str) -> Any:
        normalizers = getattr(self._learner, "vecprep_normalizers", None)
        return normalizers and normalizers.get(module_id, "values")

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        self._latest = {module_id: dict(columns) for module_id, columns in batch.items()}
        return batch

    def finish_update(self, keeps: bool) -> dict[str, int]:
        """Store or drop the latest batch, and count the rows of each module that trains."""
        latest, self._latest = self._latest, {}
        for module_id in filter(self._trains, latest if keeps else ()):
            columns, normalizer = latest[module_id], self._value_normalizer(module_id)
            targets = columns[Columns.VALUE_TARGETS]
            if normalizer is not None:  # its statistics will have moved by the time of the phase
                targets = normalizer.denormalize(targets)
            rows = {"obs": columns[Columns.OBS], "value_targets": targets}
            # RLlib adds a row to each episode, which is no step and has no real target.
            is_step = columns.get(Columns.LOSS_MASK, torch.ones_like(targets))
            self._add(module_id, _pick(rows, is_step.nonzero()[:, 0]))
        held = filter(self._trains, self.buffers)
        return {name: len(self._rows(name)["value_targets"]) for name in held if self.buffers[name]}

    def take_share(self, module_id: str, parts: list[Batch]) -> None:
        """Store this learner's share of one batch from a checkpoint."""
        leaves = [tree.flatten(part) for part in parts]
        rows = tree.map_leaves(lambda path, _: np.concatenate([x[path] for x in leaves]), parts[0])
        self._add(module_id, _part(rows, _ray.learner_index(self._learner), len(self._nodes)))

    def _add(self, module_id: str, rows: Batch) -> None:
        if not len(rows["value_targets"]):
            return
        rollout = tree.map_leaves(lambda _, leaf: leaf[:, None], rows)
        device, neighbours = self._learner.device, self._nodes.count(self._learner.node)
        try:
            if module_id not in self.buffers:
                if neighbours > 1 and device.type == "cpu":  # all their phases must fit at once
                    PhasicBuffer(neighbours * self._size).add(**rollout)
                self.buffers[module_id] = PhasicBuffer(self._size, device=device)
            self.buffers[module_id].add(**rollout)
        except MemoryError as error:
            raise type(error)(str(error).replace("rollouts", "iterations")) from None

    def _rows(self, module_id: str) -> Batch:
        buffer = self.buffers[module_id]
        views = {"obs": buffer.obs, "value_targets": buffer.value_targets}
        return tree.map_leaves(lambda _, leaf: leaf.flatten(0, 2), views)

    def copy_rows(self) -> dict[str, Batch]:
        held = {name: self._rows(name) for name, buffer in self.buffers.items() if buffer}
        return {
            name: tree.map_leaves(lambda _, leaf: to_numpy(leaf.to("cpu", copy=True)), rows)
            for name, rows in held.items()
        }

    def clear(self, frees: bool) -> None:
        self.buffers = {name: each for name, each in self.buffers.items() if each and not frees}
        for buffer in self.buffers.values():
            buffer.end_phase()

    def fit(
        self, module_id: str, epochs: int, steps: int, mean_rows: float, weight: float, seed: Any
    ) -> list[float]:
        """Run a module's phase, and return its losses. `mean_rows` is over all learners."""
        learner, rows = self._learner, self._rows(module_id)
        module, targets = learner.module[module_id].unwrapped(), rows["value_targets"]
        policy_of = module.get_train_action_dist_cls().from_logits
        shuffler = np.random.default_rng(seed and [*seed, _ray.learner_index(learner)])
        if self._augment:
            self._augment.reseed(int(shuffler.integers(2**63)))

        def forward(part: torch.Tensor, augment: Any = None) -> tuple[Any, Any]:
            # A learner with fewer rows than steps still takes part in each, with a spare row.
            picked = _pick(rows["obs"], part if len(part) else part.new_zeros(1))
            batch = {module_id: {Columns.OBS: picked}}
            batch = augment(batch=batch) if augment else batch
            return batch[module_id], learner.module.forward_train(batch)[module_id]

        with torch.no_grad():
            parts = torch.arange(len(targets), device=targets.device).tensor_split(steps)
            before = torch.cat([forward(p)[1][Columns.ACTION_DIST_INPUTS] for p in parts])
        if (normalizer := self._value_normalizer(module_id)) is not None:
            targets = normalizer.normalize(targets)
        totals = targets.new_zeros(2)
        for _ in range(epochs):
            order = torch.from_numpy(shuffler.permutation(len(targets))).to(targets.device)
            for part in order.tensor_split(steps):
                batch, outputs = forward(part, self._augment)
                values = module.compute_values(batch, embeddings=outputs.get(Columns.EMBEDDINGS))
                errors = (values[: len(part)] - targets[part]).square() / 2
                policy = policy_of(outputs[Columns.ACTION_DIST_INPUTS])
                kl = policy_of(before[part] if len(part) else before[:1]).kl(policy)[: len(part)]
                # Each row weighs the same, however many its learner has.
                losses = torch.stack([errors.sum(), kl.sum()]) * (steps / mean_rows)
                gradients = learner.compute_gradients({module_id: losses[0] + weight * losses[1]})
                learner.apply_gradients(learner.postprocess_gradients(gradients))
                totals += losses.detach()
        return (totals / (epochs * steps)).tolist()


def _pick(rows: Batch, index: torch.Tensor) -> Batch:
    return tree.map_leaves(lambda _, leaf: leaf.index_select(0, index), rows)
