"""RLlib's hooks and private parts. A new Ray should need changes here and in `_hyperparameters`."""

# ruff: noqa: SLF001

import importlib
import pickle
import uuid
import warnings
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import ray
from packaging.version import Version  # comes with Ray

from vecprep._core.callers import running_call

OLDEST_RAY, NEWEST_TESTED_RAY = "2.55", "2.61"
STATE_KEY = "vecprep"
DEFAULT_MODULE = "default_policy"
PIPELINE = "env_to_module_connector"
FAMILIES = ("PPO", "APPO", "IMPALA", "SAC", "DQN")  # a subclass comes before its base
_BATCHING_CONNECTORS = """AddObservationsFromEpisodesToBatch AddTimeDimToBatchAndZeroPad
    AddStatesFromEpisodesToBatch AgentToModuleMapping BatchIndividualItems NumpyToTensor"""


def _unsupported(what: str) -> str:
    return (
        f"Ray {ray.__version__} lacks {what}, which vecprep needs; install a tested version: "
        f"pip install 'ray[rllib]>={OLDEST_RAY},<={NEWEST_TESTED_RAY}'"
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
ValueFunctionAPI = _import("rllib.core.rl_module.apis", "ValueFunctionAPI")
TorchCNN = _import("rllib.core.models.torch.primitives", "TorchCNN")
Columns = _import("rllib.core.columns", "Columns")
Advantages = _import("rllib.connectors.learner", "GeneralAdvantageEstimation")
Flatten = _import("rllib.connectors.common.flatten_observations", "FlattenObservations")
MultiAgentEpisode = _import("rllib.env.multi_agent_episode", "MultiAgentEpisode")
Scheduler = _import("rllib.utils.schedules.scheduler", "Scheduler")
nest_of = _import("rllib.utils.spaces.space_utils", "get_base_struct_from_space")
_msgpack = _import("rllib.utils.checkpoints", "try_import_msgpack")
_store_get = _import("experimental.internal_kv", "_internal_kv_get")
_store_put = _import("experimental.internal_kv", "_internal_kv_put")
_store_delete = _import("experimental.internal_kv", "_internal_kv_del")


def need(owner: Any, *names: str) -> None:
    """Require hooks. Setting one that Ray no longer has would succeed, and change nothing."""
    for name in names:
        if not hasattr(owner, name):
            kind = owner if isinstance(owner, type) else type(owner)
            raise RuntimeError(_unsupported(f"{kind.__name__}.{name}"))


def surround(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of one object's method to `wrapper(method, ...)`."""
    need(owner, name)
    method = getattr(owner, name)
    setattr(owner, name, wraps(method)(partial(wrapper, method)))


# The algorithm


def check_algorithm(algorithm: Any) -> str | None:
    """Require an algorithm that callbacks can act on, and return its family if it is known."""
    config = algorithm.config
    if not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2):
        raise ValueError(
            "vecprep's callbacks need RLlib's new API stack: call config.api_stack("
            "enable_rl_module_and_learner=True, enable_env_runner_and_connector_v2=True)"
        )
    if config.is_offline:
        raise ValueError(
            f"vecprep's callbacks need online training, got offline {type(algorithm).__name__}"
        )
    need(algorithm, "metrics", "learner_group", "env_runner_group", "eval_env_runner_group")
    need(algorithm, "_check_component", PIPELINE)
    need(RLlibCallback, "on_evaluate_start", "on_evaluate_end", "on_environment_created")
    need(RLlibCallback, "on_episode_created", "on_episode_start", "on_episode_end")
    if Version(ray.__version__).release[:2] > Version(NEWEST_TESTED_RAY).release:
        warnings.warn(
            f"Ray {ray.__version__} is newer than {NEWEST_TESTED_RAY}, the last that vecprep's "
            "callbacks were tested on. They use private parts of RLlib: check their effect",
            stacklevel=2,
        )
    bases = {base.__name__ for base in type(algorithm).__mro__}
    return next((name for name in FAMILIES if name in bases), None)


def algorithm_being_built() -> Any:
    """Return the algorithm that is making its callbacks, or None. RLlib passes them nothing."""
    return (running_call(Algorithm.setup) or {}).get("self")


def is_opening_checkpoint() -> bool:
    """Return whether `from_checkpoint` is building the algorithm, from a config that was stored."""
    return running_call(Algorithm.from_checkpoint) is not None


def replays_episodes(config: Any) -> bool:
    """Return whether a learner's connectors make its batches from a replay buffer's episodes."""
    return any(base.__name__ in ("DQNConfig", "SACConfig") for base in type(config).__mro__)


def lifetime_steps(algorithm: Any) -> int:
    """Count the env steps sampled for training, those before a restore included."""
    return int(algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))


def wants_our_state(algorithm: Any, components: Any, not_components: Any) -> bool:
    """Return whether a call of `get_state` asks for vecprep's part."""
    return algorithm._check_component(STATE_KEY, components, not_components)


def unpack_with_arrays(data: bytes) -> Any:
    return _msgpack(error=True).unpackb(data, strict_map_key=False)


def runner_groups(algorithm: Any) -> list[Any]:
    groups = (algorithm.env_runner_group, algorithm.eval_env_runner_group)
    return [group for group in groups if group is not None]


def paths_loaded_at_build(config: Any) -> dict[str, str]:
    """Return the folders that specs' `load_state_path` took weights from, by component."""
    spec, modules = config._rl_module_spec, "learner_group/learner/rl_module"
    specs = getattr(spec, "rl_module_specs", None) or dict.fromkeys(config.policies, spec)
    paths = {name: getattr(each, "load_state_path", None) for name, each in specs.items()}
    if hasattr(spec, "rl_module_specs") and (shared := getattr(spec, "load_state_path", None)):
        names = spec.modules_to_load or config.policies
        paths |= {name: f"{shared}/{name}" for name in names if not paths.get(name)}
    return {f"{modules}/{name}": path for name, path in paths.items() if path}


# Learners


def on_learners(algorithm: Any, function: Callable[[Any], Any]) -> list[Any]:
    """Call a function on every learner, and raise what it raised there."""
    results = list(algorithm.learner_group.foreach_learner(function))
    for result in results:
        if not result.ok:
            raise result.get()  # RLlib hands an error back as if it were a result
    return [result.get() for result in results]


def learner_pipeline(learner: Any) -> Any:
    """Return the connectors that make a learner's batch. The last sees tensors on its device."""
    need(learner, "_learner_connector")
    if learner._learner_connector is None:
        raise ValueError(
            "aggregator actors make this learner's batches, out of a callback's reach: call "
            "config.learners(num_aggregator_actors_per_learner=0)"
        )
    return learner._learner_connector


def advantage_estimators(learner: Any, option: str) -> list[Any]:
    """Return the connectors that work out PPO's advantages, for the named option."""
    found = learner_pipeline(learner)[Advantages]
    if not found:
        raise ValueError(
            f"PPO's {option} acts in the learner's GeneralAdvantageEstimation connector, and this "
            "learner has none: add one, or keep add_default_connectors_to_learner_pipeline=True"
        )
    return found


def learner_index(learner: Any) -> int:
    need(learner, "_learner_index")
    return learner._learner_index


# Env runners


def runner_pipeline(env_runner: Any) -> Any:
    """Return the connectors that make the input of a runner's module."""
    need(env_runner, "_env_to_module")
    return env_runner._env_to_module


def driver_pipeline(algorithm: Any) -> Any:
    """Return the runners' connectors as the driver holds them, which is what a checkpoint gets."""
    runner = algorithm.env_runner
    return getattr(algorithm, PIPELINE) if runner is None else runner_pipeline(runner)


def has_own_connectors(config: Any) -> bool:
    """Return whether more than the default connectors make the input of a runner's module."""
    return config._env_to_module_connector is not None


def coming_connectors(env_runner: Any) -> list[Any]:
    """Return the connectors that a runner with a new env will get, unless they are the default."""
    config, spaces = env_runner.config, env_runner.spaces
    if not has_own_connectors(config):
        return []
    return config.build_env_to_module_connector(env_runner.env, spaces).connectors


def only_arranges(connector: Any) -> bool:
    """Return whether a connector is one of RLlib's that change no value."""
    return type(connector) is Flatten or type(connector).__name__ in _BATCHING_CONNECTORS.split()


def keys_dropped_in_flattening(pipeline: Any) -> set[str] | None:
    """Return the entries that `FlattenObservations` leaves out, or None if a pipeline has none."""
    return next((set(each._keys_to_remove) for each in pipeline[Flatten]), None)


def unreported_episodes(env_runner: Any) -> list[Any]:
    """Return the episodes for which `get_metrics` calls `_log_episode_metrics`, in that order."""
    need(env_runner, "_done_episodes_for_metrics")
    return env_runner._done_episodes_for_metrics


def ongoing_episodes(env_runner: Any) -> list[Any]:
    """Return the episode that each of a runner's envs is in, or is about to begin."""
    need(env_runner, "_ongoing_episodes")
    return env_runner._ongoing_episodes


def is_routine_sync(env_runner: Any, components: Any, not_components: Any) -> bool:
    """Return whether a runner's `get_state` is RLlib's own, for merging its connectors' states."""
    with_each_sample = bool(env_runner.worker_index) and not_components == "rl_module"  # IMPALA
    return with_each_sample or components == [PIPELINE, "module_to_env_connector"]


class Mailbox:
    """The latest message to an algorithm's env runners, which waits for those that restart.

    Ray can restart a runner without RLlib noticing, so no hook on the driver can be relied on.
    A runner keeps its actor id, though, and finds the message by it in the cluster's store.
    """

    _NAMESPACE = "vecprep"

    def __init__(self, algorithm: Any) -> None:
        self._groups = runner_groups(algorithm)
        self._key = uuid.uuid4().hex
        self._actor_ids: set[str] = set()
        for group in self._groups:
            need(group, "_worker_manager")
        for actor in self._actors():
            need(actor, "_actor_id", "apply")
        surround(algorithm, "cleanup", self._cleanup)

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
        """Return the message for the runner of this process, or None."""
        if not (env_runner.worker_index and ray.is_initialized()):
            return None  # a local runner lives as long as its algorithm
        actor_id = ray.get_runtime_context().get_actor_id()
        key = actor_id and _store_get(actor_id, namespace=cls._NAMESPACE)
        data = key and _store_get(key, namespace=cls._NAMESPACE)
        return pickle.loads(data) if data else None

    def _cleanup(self, cleanup: Callable[[], None]) -> None:
        cleanup()
        if self._actor_ids and ray.is_initialized():
            for key in (self._key, *self._actor_ids):
                _store_delete(key, namespace=self._NAMESPACE)
        self._actor_ids.clear()

    def _actors(self) -> Iterator[Any]:
        for group in self._groups:
            yield from group._worker_manager.actors().values()
