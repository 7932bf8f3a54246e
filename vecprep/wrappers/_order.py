"""Stacks of wrappers that can only give wrong results."""

import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from gymnasium import vector
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from vecprep._arrays import tree
from vecprep._core import core_of
from vecprep._core.augment.ranges import parts_of
from vecprep._core.layers import layers_of
from vecprep._persistence.stateful import is_stateful
from vecprep.augment import Crop, Flip, Rotate90, Translate
from vecprep.wrappers._episodes import UNMOVED
from vecprep.wrappers._simulators import beneath, identify

_NORMALIZERS = ("NormalizeObservation", "NormalizeReward")
_REWARD_CHANGERS = ("NormalizeReward", "TransformReward", "ClipReward")
_VERBS = "Normalize Augment Transform Filter Flatten Reshape Dtype Rescale Grayscale Resize"
_CHANGERS = (*_REWARD_CHANGERS, "FrameStack", *(f"{verb}Observation" for verb in _VERBS.split()))
_CHANGERS += ("VectorObservationWrapper", "VectorRewardWrapper")
_SYNONYMS = {"FrameStackObservation": "FrameStack", "VecFrameStack": "FrameStack"}
_SYNONYMS |= {"VecMonitor": "RecordEpisodeStatistics"}

Guard = tuple[str, Any]
"""A mistake that lasts only while an inner wrapper learns or augments: its message, and that."""


class _InWorkers(NamedTuple):
    """Stands for a wrapper around each single env of an `AsyncVectorEnv`."""

    name: str
    envs: Any


def check_order(env: Any) -> list[Guard]:
    """Refuse a misplaced wrapper, of `env` and those down to vecprep's next one, or guard it.

    That one has checked the rest already. Other libraries' wrappers are recognised by class name.
    """
    layers, guards = _all_layers(env), {}
    unchecked = 1 + len([*itertools.takewhile(lambda layer: not is_stateful(layer), layers[1:])])
    for depth, outer in enumerate(layers[:unchecked]):
        for inner in layers[depth + 1 :]:
            for mistake in _mistakes(outer, inner):
                if isinstance(mistake, str):
                    raise ValueError(mistake)
                guards[mistake[0]] = inner.envs if isinstance(inner, _InWorkers) else inner
    return list(guards.items())


def check_callers(env: Any) -> None:
    """In `reset`, check other libraries' wrappers outside `env`, which show only as its callers."""
    frame, outermost = cast(Any, sys._getframe(2)), env  # noqa: SLF001
    while frame is not None and frame.f_code.co_name == "reset":
        caller, frame = frame.f_locals.get("self"), frame.f_back
        outermost = caller if any(x is env for x in layers_of(caller)) else outermost
    if not is_stateful(outermost):
        check_guards(check_order(outermost))


def check_guards(guards: list[Guard]) -> None:
    """Before a step, refuse each mistake whose inner wrapper is switched on."""
    for message, inner in guards:
        if isinstance(inner, AsyncVectorEnv):
            is_on = any(inner.get_attr("update_running_mean"))
        elif "AugmentObservation" in _names(inner):
            is_on = getattr(inner, "enabled", True)
        else:
            is_frozen = is_stateful(inner) and cast(Any, inner).normalizer.frozen
            is_on = getattr(inner, "update_running_mean", True) and not is_frozen
        if is_on:
            (error := ValueError(message)).add_note(UNMOVED)
            raise error


def _all_layers(env: Any) -> list[Any]:
    """List a stack's layers from the outside in, and then those of its first single env."""
    layers = layers_of(env)
    if isinstance(core := layers[-1], SyncVectorEnv):
        return layers + layers_of(core.envs[0])
    if isinstance(core, AsyncVectorEnv) and not core.closed:
        names = re.findall(r"<(\w+)(?=<)", core.call("__str__")[0])
        return layers + [_InWorkers(name, core) for name in names]
    return layers


def _mistakes(outer: Any, inner: Any) -> Iterator[str | Guard]:
    both_ours = is_stateful(outer) and is_stateful(inner)
    outside, inside = _name(outer), _name(inner)
    if both_ours and not inner._is_stateless:  # noqa: SLF001
        modes = [x.metadata.get("autoreset_mode") for x in (outer, outer.env, inner)]
        if modes[2] is not None and modes[0] not in modes[1:]:
            yield (
                f"{outside} takes the autoreset mode as {modes[0].name}, and the {inside} beneath "
                f"it as {modes[2].name}. Give autoreset_mode= to the innermost wrapper alone"
            )
    if both_ours and _are_apart(outer, inner):
        return
    for pair in itertools.product(sorted(_names(outer)), sorted(_names(inner))):
        match pair:
            case "RecordTransitions", "RecordTransitions" if (
                both_ours and outer.buffer is inner.buffer
            ):
                yield "two RecordTransitions fill one buffer, which gets every step twice. Keep one"
            case "RecordTransitions", name if name in _NORMALIZERS and _records(outer, raw=True):
                message = (
                    f"RecordTransitions is outside {name}, which is learning, so the buffer's data "
                    "would go stale. Put it inside and normalise each sample, or freeze the "
                    "normaliser"
                )
                yield message, inner
            case name, "RecordTransitions" if name in _CHANGERS and _records(inner, raw=False):
                yield (
                    f"{outside} is outside the RecordTransitions of a rollout, which would not "
                    "hold what the policy gets. Put that RecordTransitions outermost"
                )
            case _, "RecordTransitions" if _changes_actions(outer, inner):
                yield (
                    f"{outside} is outside RecordTransitions, whose buffer would not hold the "
                    "actions that the policy sent. Put it inside, or use vecprep's action wrappers"
                )
            case "RecordEpisodeStatistics", "NormalizeReward" if not (
                is_stateful(outer) or _has_statistics(inner)
            ):
                yield (
                    f"{outside} is outside NormalizeReward, so it reports scaled returns. Put it "
                    "inside, or use vecprep's RecordEpisodeStatistics"
                )
            case "RecordEpisodeStatistics", _ if is_stateful(outer) and _hides_rewards(
                inner, outer
            ):
                yield (
                    f"RecordEpisodeStatistics cannot see the raw rewards beneath {inside}, which "
                    f"is not vecprep's. Put it inside, or use vecprep's {inside}"
                )
            case name, other if name == other and name in _NORMALIZERS:
                yield f"{outside} is outside {inside}, so the data are normalised twice. Keep one"
            case "AugmentObservation", "NormalizeObservation" if getattr(
                outer, "_assumes_pixel_range", False
            ):
                yield (
                    "AugmentObservation is outside NormalizeObservation, but its transform changes "
                    "colours, and takes floats to lie from 0 to 1. Put it inside"
                )
            case "FrameStack", "AugmentObservation" if _frames(outer) != 1 and _moves(inner):
                message = (
                    f"{outside} is outside AugmentObservation, so the frames of a stack are moved "
                    "differently, which looks like motion. Put FrameStack inside, or pass "
                    'redraw="episode"'
                )
                yield message, inner
            case "FrameStack", _ if _frames(outer) > 1 and _frames(inner) > 1:
                yield f"{outside} is outside {inside}, which stacks frames already. Keep one"


def _name(layer: Any) -> str:
    return layer.name if isinstance(layer, _InWorkers) else type(layer).__name__


def _names(layer: Any) -> set[str]:
    """Return the names of all that a layer is, in vecprep's words."""
    names = {_name(layer), *(cls.__name__ for cls in type(layer).__mro__)}
    if "VecNormalize" in names and "StackVecNormalize" not in names:  # which only shows the stack's
        names.update(itertools.compress(_NORMALIZERS, (layer.norm_obs, layer.norm_reward)))
    return {_SYNONYMS.get(name, name) for name in names}


def _are_apart(*wrappers: Any) -> bool:
    """Return whether two wrappers take different entries of the observations."""
    own, other = (
        x.keys if "RecordTransitions" in _names(x) else x._paths  # noqa: SLF001
        for x in wrappers
    )
    pairs = list(itertools.product(own or (), other or ()))
    return bool(pairs) and not any(tree.is_under(a, b) or tree.is_under(b, a) for a, b in pairs)


def _records(wrapper: Any, *, raw: bool) -> bool:
    return is_stateful(wrapper) and core_of(cast(Any, wrapper).buffer).holds_raw_data == raw


def _changes_actions(layer: Any, recorder: Any) -> bool:
    """Return whether a wrapper hides the policy's actions. Replay may hold them clipped."""
    is_harmless = _name(layer) == "ClipAction" and _records(recorder, raw=True)
    return isinstance(layer, vector.VectorActionWrapper) and not is_harmless


def _has_statistics(layer: Any) -> bool:
    """Return whether raw returns are recorded beneath a layer, so that scaled ones are meant."""
    return any("RecordEpisodeStatistics" in _names(inner) for inner in layers_of(layer))


def _hides_rewards(layer: Any, statistics: Any) -> bool:
    """Return whether another library's wrapper changes rewards before any of vecprep's has them."""
    names = _REWARD_CHANGERS if isinstance(layer, VectorEnv) else ["NormalizeReward"]
    first = statistics._first_changer  # noqa: SLF001
    return not _names(layer).isdisjoint(names) and (first is None or first not in layers_of(layer))


def _moves(layer: Any) -> bool:
    """Return whether an `AugmentObservation` moves each step's images differently."""
    if not is_stateful(layer) or cast(Any, layer).redraw == "episode":
        return False
    parts = parts_of(transform := cast(Any, layer).transform)
    if isinstance(transform, Flip):
        return 0 < transform.p < 1
    return any(isinstance(part, Crop | Translate | Flip | Rotate90) for part in parts)


def _frames(layer: Any) -> int:
    """Return how many frames a layer stacks: 1 if it does not."""
    if isinstance(layer, _InWorkers):
        return layer.envs.get_attr("stack_size")[0] if "FrameStack" in _names(layer) else 1
    if "FrameStack" in _names(layer):
        return getattr(layer, "size" if is_stateful(layer) else "stack_size", 2)
    return identify(layer).frames(layer) if beneath(layer)[-1] is layer else 1


def frames_in(env: Any, path: str) -> int:
    """Return how many frames one entry of an env's observations stacks."""
    layers = (x for x in _all_layers(env) if not is_stateful(x) or path in cast(Any, x)._paths)  # noqa: SLF001
    return max(map(_frames, layers))
