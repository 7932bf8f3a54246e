"""Every use of Ray's and RLlib's private parts. A new Ray version should need changes only here."""

# ruff: noqa: SLF001

import importlib
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any

import ray

SUPPORTED_RAY = ">=2.61,<2.62"
STATE_KEY = "vecprep"

# What each algorithm's loss reads. APPO's config has a lambda_ too, which nothing uses.
# A subclass comes before its base.
HYPERPARAMETERS = {
    "PPO": ("lr", "gamma", "lambda_", "entropy_coeff", "clip_param"),
    "APPO": ("lr", "gamma", "entropy_coeff", "clip_param"),
    "IMPALA": ("lr", "gamma", "entropy_coeff"),
    "SAC": ("lr", "gamma", "actor_lr", "critic_lr", "alpha_lr"),
    "DQN": ("lr", "gamma"),
}
SAC_OPTIMIZERS = {"actor_lr": ("policy",), "critic_lr": ("qf", "qf_twin"), "alpha_lr": ("alpha",)}


def _unsupported(what: str) -> str:
    return (
        f"Ray {ray.__version__} lacks {what}, which vecprep needs; install a supported version: "
        f"pip install 'ray[rllib]{SUPPORTED_RAY}'"
    )


def _import(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(f"ray.{module}"), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(f"{_unsupported(f'ray.{module}.{name}')} ({error})") from error


RLlibCallback = _import("rllib.callbacks.callbacks", "RLlibCallback")
ConnectorV2 = _import("rllib.connectors.connector_v2", "ConnectorV2")
Algorithm = _import("rllib.algorithms.algorithm", "Algorithm")
AlgorithmConfig = _import("rllib.algorithms.algorithm_config", "AlgorithmConfig")
RLModuleSpec = _import("rllib.core.rl_module.rl_module", "RLModuleSpec")
TorchCNN = _import("rllib.core.models.torch.primitives", "TorchCNN")
NEXT_OBS = _import("rllib.core.columns", "Columns").NEXT_OBS
_Advantages = _import("rllib.connectors.learner", "GeneralAdvantageEstimation")
_Scheduler = _import("rllib.utils.schedules.scheduler", "Scheduler")
_store_get = _import("experimental.internal_kv", "_internal_kv_get")
_store_put = _import("experimental.internal_kv", "_internal_kv_put")
_store_delete = _import("experimental.internal_kv", "_internal_kv_del")


def need(owner: Any, *names: str) -> None:
    """Require hooks. Setting one that Ray no longer has would succeed, and change nothing."""
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type) else type(owner)
            raise RuntimeError(_unsupported(f"{kind.__name__}.{name}"))


# The algorithm


def check_algorithm(algorithm: Any) -> str:
    """Require an algorithm that the callbacks can act on, and name its family."""
    config = algorithm.config
    if not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2):
        raise ValueError(
            "vecprep's callbacks need RLlib's new API stack: call config.api_stack("
            "enable_rl_module_and_learner=True, enable_env_runner_and_connector_v2=True)"
        )
    bases = {base.__name__ for base in type(algorithm).__mro__}
    family = next((name for name in HYPERPARAMETERS if name in bases), None)
    if family is None or config.is_offline:
        raise ValueError(
            f"vecprep's callbacks work with online {', '.join(HYPERPARAMETERS)} and their "
            f"subclasses, got {'offline ' * config.is_offline}{type(algorithm).__name__}"
        )
    need(algorithm, "get_state", "set_state", "restore_from_path", "_check_component", "cleanup")
    need(algorithm, "metrics", "learner_group", "env_runner_group", "eval_env_runner_group")
    need(RLlibCallback, "on_train_result", "on_evaluate_start", "on_evaluate_end")
    need(RLlibCallback, "on_environment_created", "on_episode_created", "on_episode_start")
    need(RLlibCallback, "on_episode_end")
    return family


def lifetime_steps(algorithm: Any) -> int:
    """Count the env steps sampled for training, those before a restore included."""
    return int(algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))


def has_torch_lr_schedulers(config: Any) -> bool:
    """Tell whether torch's own schedulers drive the learning rate."""
    need(config, "_torch_lr_scheduler_classes")
    return bool(config._torch_lr_scheduler_classes)


def surround(algorithm: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of one algorithm's method to `wrapper(method, ...)`."""
    method = getattr(algorithm, name)
    setattr(algorithm, name, wraps(method)(partial(wrapper, method)))


def wants_our_state(algorithm: Any, components: Any, not_components: Any) -> bool:
    """Tell whether a call of `get_state` asks for vecprep's part."""
    return algorithm._check_component(STATE_KEY, components, not_components)


# Learners


def on_learners(algorithm: Any, function: Callable[[Any], Any]) -> list[Any]:
    """Call a function on every learner, and raise what it raised there."""
    results = list(algorithm.learner_group.foreach_learner(function))
    for result in results:
        if not result.ok:
            raise result.get()  # RLlib hands an error back as if it were a result
    return [result.get() for result in results]


def set_hyperparameters(algorithm: Any, family: str, values: Mapping[str, float]) -> None:
    """Put values where the algorithm reads them."""
    on_learners(algorithm, partial(_set_on_learner, family=family, values=values))
    if "gamma" in values:  # n-step replay reads it from the frozen config
        object.__setattr__(algorithm.config, "gamma", values["gamma"])


def _set_on_learner(learner: Any, family: str, values: Mapping[str, float]) -> None:
    module_ids = list(learner.module.keys())
    configs = [learner.config, *map(learner.config.get_config_for_module, module_ids)]
    for name, value in values.items():
        # Losses read gamma and clip_param from these, and modules added later start from them.
        for config in configs:
            for field in SAC_OPTIMIZERS if (family, name) == ("SAC", "lr") else (name,):
                need(config, field)
                object.__setattr__(config, field, value)
        if name == "lr" or name in SAC_OPTIMIZERS:
            need(learner, "_optimizer_lr_schedules", "_set_optimizer_lr", "_named_optimizers")
            for optimizer in _optimizers(learner, name):
                learner._optimizer_lr_schedules[optimizer] = _Scheduler(value)
                learner._set_optimizer_lr(optimizer, value)
        elif name == "entropy_coeff":
            need(learner, "entropy_coeff_schedulers_per_module")
            for module_id in module_ids:
                learner.entropy_coeff_schedulers_per_module[module_id] = _Scheduler(value)
        elif family == "PPO" and name in ("gamma", "lambda_"):
            for estimator in _advantage_estimators(learner, name):
                need(estimator, name)
                setattr(estimator, name, value)


def _optimizers(learner: Any, name: str) -> list[Any]:
    endings = tuple(f"_{role}" for role in SAC_OPTIMIZERS.get(name, ())) or ""
    found = [value for key, value in learner._named_optimizers.items() if key.endswith(endings)]
    if not found:
        raise ValueError(
            f"{name} drives none of this learner's optimizers, {list(learner._named_optimizers)}; "
            "schedule lr, which drives them all"
        )
    return found


def _advantage_estimators(learner: Any, name: str) -> list[Any]:
    found = learner_pipeline(learner)[_Advantages]
    if not found:
        raise ValueError(
            f"PPO's {name} acts in the learner's GeneralAdvantageEstimation connector, and this "
            "learner has none: add one, or keep add_default_connectors_to_learner_pipeline=True"
        )
    return found


def learner_pipeline(learner: Any) -> Any:
    """Give the connectors that make a learner's batch. The last sees tensors on its device."""
    need(learner, "_learner_connector")
    if learner._learner_connector is None:
        raise ValueError(
            "aggregator actors make this learner's batches, out of a callback's reach: call "
            "config.learners(num_aggregator_actors_per_learner=0)"
        )
    return learner._learner_connector


def learner_index(learner: Any) -> int:
    """Give a learner's place in its group."""
    need(learner, "_learner_index")
    return learner._learner_index


# Env runners


def wrap_env(env_runner: Any, wrap: Callable[[Any], Any]) -> None:
    """Wrap a runner's vector env beneath the wrapper that turns its info into a list."""
    if type(env_runner.env).__name__ != "DictInfoToList":
        raise RuntimeError(_unsupported(f"DictInfoToList around a {type(env_runner).__name__}"))
    env_runner.env.env = wrap(env_runner.env.env)


class Mailbox:
    """The latest message to an algorithm's env runners, which waits for those that restart.

    Ray can restart a runner without RLlib noticing, so no hook on the driver can be relied on.
    A runner keeps its actor id, though, and finds the message by it in the cluster's store.
    """

    _NAMESPACE = "vecprep"

    def __init__(self, algorithm: Any) -> None:
        groups = (algorithm.env_runner_group, algorithm.eval_env_runner_group)
        self._groups = [group for group in groups if group is not None]
        self._key = uuid.uuid4().hex
        self._actor_ids: set[str] = set()
        for group in self._groups:
            need(group, "_worker_manager")
        for actor in self._actors():
            need(actor, "_actor_id", "apply")

    def send(self, deliver: Callable[[Any, Any], None], message: Any) -> None:
        """Have `deliver(runner, message)` run on every runner before it next samples."""
        actors = list(self._actors())
        if actors:
            _store_put(self._key, pickle.dumps(message), namespace=self._NAMESPACE)
        for actor in actors:
            if (actor_id := actor._actor_id.hex()) not in self._actor_ids:
                _store_put(actor_id, self._key, namespace=self._NAMESPACE)
                self._actor_ids.add(actor_id)
            actor.apply.remote(deliver, message)  # an actor takes calls in order, so none waits
        for group in self._groups:
            if group.local_env_runner is not None:
                deliver(group.local_env_runner, message)

    @classmethod
    def fetch(cls, env_runner: Any) -> Any:
        """Give the message for the runner of this process, or None."""
        if not (env_runner.worker_index and ray.is_initialized()):
            return None  # a local runner lives as long as its algorithm
        actor_id = ray.get_runtime_context().get_actor_id()
        key = actor_id and _store_get(actor_id, namespace=cls._NAMESPACE)
        data = key and _store_get(key, namespace=cls._NAMESPACE)
        return pickle.loads(data) if data else None

    def close(self) -> None:
        """Leave nothing in the cluster's store."""
        if self._actor_ids and ray.is_initialized():
            for key in (self._key, *self._actor_ids):
                _store_delete(key, namespace=self._NAMESPACE)
        self._actor_ids.clear()

    def _actors(self) -> Iterator[Any]:
        for group in self._groups:
            yield from group._worker_manager.actors().values()
