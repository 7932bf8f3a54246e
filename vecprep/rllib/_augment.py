"""Augmenting the batch that a learner trains on."""

import copy
import uuid
from functools import partial
from typing import Any, Self

from gymnasium.vector.utils import create_empty_array

from vecprep._batch import tree
from vecprep.augment import Transform
from vecprep.rllib import _ray
from vecprep.rllib._run import Callback, Run


class AugmentCallback(Callback):
    """Augment each train batch on the learner's device, for PPO, DQN and SAC.

    Env runners, evaluation and PPO's advantages see clean frames. `obs` and `next_obs` share a
    draw. PPO's probability ratio is biased: it compares the policy on augmented frames with the
    one that acted on clean ones.

    Examples:
        >>> from ray.rllib.algorithms.dqn import DQNConfig
        >>> from vecprep.augment import Crop
        >>> config = DQNConfig().callbacks(AugmentCallback.of(Crop(4, fill="edge")))
    """

    def __init__(self, transform: Transform | None = None, keys: Any = None) -> None:
        super().__init__()
        if not isinstance(transform, Transform):
            raise TypeError(
                "AugmentCallback needs a transform from vecprep.augment, as in "
                f"AugmentCallback.of(Crop(4)), got {transform!r}"
            )
        self._transform, self._keys = transform, tree.check_keys(keys)
        self._name = uuid.uuid4().hex

    @classmethod
    def of(cls, transform: Transform, keys: Any = None) -> type[Self]:
        """Give what `config.callbacks` takes.

        Args:
            transform: It must keep the images' shape. With a seed, a run repeats its draws, and
                they still differ between learners and go on changing after a restore.
            keys: The images of a nested observation; None finds them as the transform does.
        """
        return cls._with(transform, keys)

    def _start(self, run: Run) -> None:
        if run.family in ("APPO", "IMPALA"):
            raise ValueError(
                f"{run.family} works out its advantages inside the loss, so they cannot come from "
                "clean frames: remove AugmentCallback, or use it with PPO, DQN or SAC"
            )
        connector = AugmentBatch(copy.deepcopy(self._transform), self._keys, self._name)
        _ray.on_learners(run.algorithm, connector.join)

    def _send(self) -> None:
        stream, algorithm = self._transform.random_stream, self._run.algorithm
        seed = [stream.get_state(), _ray.lifetime_steps(algorithm)] if stream.is_seeded else None
        _ray.on_learners(algorithm, partial(_reseed, name=self._name, seed=seed))


class AugmentBatch(_ray.ConnectorV2):
    """The last connector of a learner."""

    def __init__(self, transform: Transform, keys: tuple[str, ...] | None, name: str) -> None:
        super().__init__()
        self.transform, self.keys, self.name = transform, keys, name

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        for columns in batch.values():
            params = self.transform.sample(columns["obs"], keys=self.keys)
            for column in columns.keys() & {"obs", _ray.NEXT_OBS}:
                columns[column] = self.transform.apply(columns[column], params, keys=self.keys)
        return batch

    def join(self, learner: Any) -> None:
        """Check the transform on what each module observes, and follow the learner's connectors."""
        for module_id, module in learner.module.items():
            space = module.unwrapped().observation_space
            images = create_empty_array(space, 1)
            try:
                result = self.transform.center(images, keys=self.keys)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"{self.transform} cannot augment {space}, which module {module_id!r} "
                    f"observes: {error}"
                ) from None
            if _shapes(result) != _shapes(images):
                raise ValueError(
                    f"{self.transform} turns images of shape {_shapes(images)} into "
                    f"{_shapes(result)}, but the module also acts on the env's own: choose a "
                    "transform that keeps the size, such as Crop(4)"
                )
        _ray.learner_pipeline(learner).append(self)


def _shapes(batch: Any) -> Any:
    return tree.map_leaves(lambda _, leaf: list(leaf.shape[1:]), batch)


def _reseed(learner: Any, name: str, seed: list[int] | None) -> None:
    for connector in _ray.learner_pipeline(learner)[AugmentBatch]:
        if connector.name == name:
            connector.transform.random_stream.restart(seed and [*seed, _ray.learner_index(learner)])
