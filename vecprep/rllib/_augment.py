"""Augmenting what a learner trains on: its batch, or a term of its loss."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from gymnasium.vector.utils import create_empty_array

from vecprep import _migrations
from vecprep._arrays import tree
from vecprep._arrays.checks import check_float
from vecprep._arrays.layout import find_layout
from vecprep._arrays.types import Keys
from vecprep._core import core_of
from vecprep._core.augment.ranges import range_mistake
from vecprep.augment import Compose, Transform
from vecprep.rllib import _ray
from vecprep.rllib._connectors import NormalizeBatch
from vecprep.rllib._ray import Columns
from vecprep.rllib._run import Callback, Run, refuse_assignment

Augmentation = Transform | Callable[[torch.Tensor], torch.Tensor]
Consistency = float | Literal[False] | None

_DRAC_WEIGHT = 0.1


class AugmentCallback(Callback):
    """Train on augmented frames, on the learner's device. Runners and evaluation see clean ones.

    The loss of PPO, APPO and IMPALA sees clean frames too, and gains DrAC's term, which is
    logged as `consistency_loss`:

        KL(policy(clean) || policy(augmented)) + (value(augmented) - value(clean))^2 / 2

    For DQN and SAC the train batch is augmented, with one draw for `obs` and `next_obs`.

    Args:
        transform: A transform, or a function of a tensor of images. It must keep their shape.
            With a seed, a run repeats its draws, and they still differ between learners and go
            on changing after a restore.
        keys: The images of a nested observation; None finds them as the transform does.
        consistency: The weight of DrAC's term; None is 0.1 for PPO, APPO and IMPALA. False
            augments PPO's batch itself, which biases its probability ratio and its KL term.

    Examples:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> from vecprep.augment import Crop
        >>> config = PPOConfig().callbacks(AugmentCallback.of(Crop(4)))
    """

    def __init__(
        self,
        transform: Augmentation | None = None,
        keys: Keys | None = None,
        consistency: Consistency = None,
    ) -> None:
        super().__init__()
        self._transform, self._augment = transform, AugmentBatch(transform, tree.check_keys(keys))
        if consistency is None:
            consistency = _migrations.rllib_defaults(type(self)).get("consistency")
        elif consistency is not False:
            consistency = check_float("consistency", consistency, 0)
        self._consistency = consistency
        self._attribute = f"vecprep_augment_{uuid.uuid4().hex}"  # a config may list several

    def _start(self, run: Run) -> None:
        weight = self._weight_for(run.family("AugmentCallback"))
        add = partial(_add_to_learner, self._augment, self._attribute, weight)
        if mistake := max(_ray.on_learners(run.algorithm, add)[0], default=""):
            run.refuse_training(mistake)

    def _weight_for(self, family: str) -> float | None:
        """Return the weight of DrAC's term, or None to augment the batch."""
        if family in ("DQN", "SAC"):
            if isinstance(self._consistency, float):
                raise ValueError(
                    f"consistency is for PPO, APPO and IMPALA; {family} learns from augmented "
                    "batches with no bias: remove it"
                )
            return None
        if self._consistency is not False:
            return _DRAC_WEIGHT if self._consistency is None else self._consistency
        if family != "PPO":
            raise ValueError(
                f"{family} works out its advantages inside the loss, so they cannot come from "
                "clean frames if the batch is augmented: remove consistency=False"
            )
        return None

    def _send(self) -> None:
        algorithm, seed = self._run.algorithm, None
        if isinstance(self._transform, Transform) and core_of(self._transform).generator.is_seeded:
            seed = [core_of(self._transform).generator.state, _ray.lifetime_steps(algorithm)]
        _ray.on_learners(algorithm, partial(_reseed, attribute=self._attribute, seed=seed))


refuse_assignment(AugmentCallback, "transform", "keys", "consistency")


class AugmentBatch(_ray.ConnectorV2):
    """Augments each module's part of a batch of tensors."""

    def __init__(self, transform: Any, keys: tuple[str, ...] | None) -> None:
        super().__init__()
        if isinstance(transform, type) or not callable(transform):
            raise TypeError(
                "the callback needs a transform from vecprep.augment or a function of images, "
                f"as in .of(transform=Crop(4)), got {transform!r}"
            )
        self.transform, self.keys = Compose(transform, seed=0), keys
        if core_of(self.transform).converts:
            raise ValueError(
                "the transform changes only what is learned from, so with ToFloat the module "
                "would act on other inputs: leave it out, and scale the frames in the module"
            )

    def reseed(self, seed: int | list[int] | None) -> None:
        core_of(self.transform).generator.reseed(seed)

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        for columns in batch.values():
            params = self.transform.sample(columns[Columns.OBS], keys=self.keys)
            for column in columns.keys() & {Columns.OBS, Columns.NEXT_OBS}:
                columns[column] = self.transform.apply(columns[column], params, keys=self.keys)
        return batch

    def try_on(self, module_id: str, space: Any, device: Any) -> str:
        """Raise if the transform cannot take a space's images, or changes their shape.

        Return a message if it takes floats to lie from 0 to 1 and these do not, and otherwise "".
        Unbounded images count as normalised ones.
        """
        (given,) = self.transform.transforms
        zeros = create_empty_array(space, 2)
        images = tree.map_leaves(lambda _, leaf: torch.as_tensor(leaf, device=device), zeros)
        try:
            result = self(batch={module_id: {Columns.OBS: images}})[module_id][Columns.OBS]
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{given} cannot augment {space}, which module {module_id!r} observes: {error}"
            ) from None
        if _shapes(result) != _shapes(images):
            raise ValueError(
                f"{given} turns images of shape {_shapes(images)} into {_shapes(result)}, but the "
                "module also acts on the env's own: choose a transform that keeps the size, such "
                "as Crop(4)"
            )
        spaces, before = tree.flatten(_ray.nest_of(space)), tree.flatten(images)
        changed = [path for path, leaf in tree.flatten(result).items() if leaf is not before[path]]
        for path in changed:
            box = spaces[path]
            image = find_layout((1, *box.shape), box.dtype, self.transform.channel_axis)
            if mistake := range_mistake(given, image, box.low.min(), box.high.max(), math.inf):
                return f"{mistake}. Beside NormalizeCallback, use Crop, Flip or Cutout(color=0)"
        return ""


def _shapes(batch: Any) -> Any:
    return tree.map_leaves(lambda _, leaf: list(leaf.shape[1:]), batch)


def _add_to_learner(
    augment: AugmentBatch, attribute: str, weight: float | None, learner: Any
) -> list[str]:
    """Have a learner augment, and return what is wrong with the range of each module's images."""
    mistakes = [
        augment.try_on(module_id, module.unwrapped().observation_space, learner.device)
        for module_id, module in learner.module.items()
    ]
    setattr(learner, attribute, augment)
    if weight is not None:
        _ray.surround(learner, "compute_losses", partial(_with_term, learner, augment, weight))
    elif (pipeline := _ray.learner_pipeline(learner))[NormalizeBatch]:
        pipeline.insert_before(NormalizeBatch, augment)  # so that it gets raw frames
    else:
        pipeline.append(augment)
    return mistakes


def _reseed(learner: Any, attribute: str, seed: list[int] | None) -> None:
    getattr(learner, attribute).reseed(seed and [*seed, _ray.learner_index(learner)])


def _with_term(
    learner: Any,
    augment: AugmentBatch,
    weight: float,
    compute_losses: Callable[..., Any],
    *,
    fwd_out: Any,
    batch: Any,
) -> Any:
    """Return each module's loss with DrAC's term added."""
    losses = compute_losses(fwd_out=fwd_out, batch=batch)
    for module_id, outputs in fwd_out.items():
        if module_id in losses and Columns.ACTION_DIST_INPUTS in outputs:
            clean = batch[module_id]
            augmented = augment(batch={module_id: dict(clean)})[module_id]
            term = _consistency(learner.module[module_id].unwrapped(), clean, outputs, augmented)
            learner.metrics.log_value((module_id, "consistency_loss"), term.detach(), window=1)
            losses[module_id] = losses[module_id] + weight * term
    return losses


def _consistency(module: Any, clean: Any, clean_outputs: Any, augmented: Any) -> torch.Tensor:
    policy_of = module.get_train_action_dist_cls().from_logits
    outputs = module.forward_train(augmented)
    with torch.no_grad():  # the clean outputs are the targets
        target_policy = policy_of(clean_outputs[Columns.ACTION_DIST_INPUTS].detach())
        target = module.compute_values(clean, embeddings=clean_outputs.get(Columns.EMBEDDINGS))
    value = module.compute_values(augmented, embeddings=outputs.get(Columns.EMBEDDINGS))
    gaps = target_policy.kl(policy_of(outputs[Columns.ACTION_DIST_INPUTS]))
    gaps = gaps + (value - target).square() / 2
    mask = clean.get(Columns.LOSS_MASK)
    return gaps.mean() if mask is None else gaps[mask.bool()].mean()
