"""The merged statistics, for serving a trained policy."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from vecprep._arrays.checks import check_choice, listing
from vecprep._arrays.types import FilePath
from vecprep._persistence.saved import reporting_damage
from vecprep.rllib._checkpoints import locate, read_states, saved_states
from vecprep.rllib._normalizers import Name, by_module, frozen_normalizer
from vecprep.rllib._ray import STATE_KEY, Algorithm
from vecprep.stats import Normalizer, RewardNormalizer, ValueNormalizer

if TYPE_CHECKING:
    from ray.tune import Checkpoint

_Observations = Literal["observations"]
_Rewards = Literal["rewards"]
_Values = Literal["values"]


@overload
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = ..., *, name: _Observations = ...
) -> Normalizer: ...
@overload
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = ..., *, name: _Rewards
) -> RewardNormalizer: ...
@overload
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = ..., *, name: _Values
) -> ValueNormalizer: ...
def normalizer_of(
    algorithm: Algorithm, module_id: str | None = None, *, name: Name = "observations"
) -> Any:
    """Give a frozen copy of a module's normaliser, as merged after the last iteration.

    Args:
        algorithm: An algorithm that has a `NormalizeCallback`.
        module_id: It may be left out where there is one module.
        name: `"observations"`, `"rewards"` or `"values"`.
    """
    if not isinstance(algorithm, Algorithm):
        raise TypeError(
            f"expected an RLlib Algorithm, got {type(algorithm).__name__}; for a checkpoint, "
            "call normalizer_from_checkpoint"
        )
    states = saved_states(algorithm.get_state(components=STATE_KEY))
    return _normalizer_in(states, module_id, name, "this algorithm")


@overload
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = ..., *, name: _Observations = ...
) -> Normalizer: ...
@overload
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = ..., *, name: _Rewards
) -> RewardNormalizer: ...
@overload
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = ..., *, name: _Values
) -> ValueNormalizer: ...
def normalizer_from_checkpoint(
    path: "FilePath | Checkpoint", module_id: str | None = None, *, name: Name = "observations"
) -> Any:
    """Read a module's normaliser, frozen, from a checkpoint. Ray need not be running.

    The checkpoint is read as data: no code in it runs.

    Args:
        path: The folder or URI of an algorithm's checkpoint, a Tune `Checkpoint`, or what
            `algorithm.save` returned.
        module_id: It may be left out where there is one module.
        name: `"observations"`, `"rewards"` or `"values"`.
    """
    filesystem, folder = locate(path)
    states = read_states(filesystem, folder)
    return _normalizer_in(states, module_id, name, f"the checkpoint {folder}")


def _normalizer_in(states: Mapping[str, Any], module_id: str | None, name: Name, owner: str) -> Any:
    check_choice("name", name, get_args(Name))
    with reporting_damage(owner):
        modules = by_module(states.get("NormalizeCallback", {}))
        if not any(name in saved for saved in modules.values()):
            raise ValueError(
                f"{owner} has no {name[:-1]} statistics: its config lacks "
                f"NormalizeCallback.of({name}=True), so its {name} are raw"
            )
        if module_id is None and len(modules) == 1:
            (module_id,) = modules
        if module_id is None or module_id not in modules:
            raise ValueError(
                f"module_id must name one of the modules of {owner}, {listing(sorted(modules))}; "
                f"got {module_id!r}"
            )
        if name not in modules[module_id]:
            raise ValueError(f"module {module_id!r} of {owner} takes its {name} raw")
        return frozen_normalizer(name, modules[module_id][name])
