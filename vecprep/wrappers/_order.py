"""Stacks of wrappers that can only be a mistake."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

from gymnasium.vector import SyncVectorEnv, VectorActionWrapper, VectorEnv

from vecprep._core import core_of
from vecprep._core.layers import layers_of
from vecprep._persistence.stateful import is_stateful, kind_of
from vecprep.augment import Compose, Crop, Flip, OneOf, Rotate90, Translate
from vecprep.wrappers._simulators import beneath, identify

_NORMALIZERS = ("NormalizeObservation", "NormalizeReward")
_REWARD_CHANGERS = ("NormalizeReward", "TransformReward", "ClipReward")
_VERBS = "Normalize Augment Transform Filter Flatten Reshape Dtype Rescale Grayscale Resize"
_CHANGERS = (*_REWARD_CHANGERS, "FrameStack", *(f"{verb}Observation" for verb in _VERBS.split()))


def find_mistakes(env: Any) -> list[str]:
    """Return a warning for each misplaced wrapper, of `env` and those down to vecprep's next one.

    That one has checked the rest already. Other libraries' wrappers are recognised by class name.
    """
    layers = layers_of(env)
    unchecked = 1 + len([*itertools.takewhile(lambda layer: not is_stateful(layer), layers[1:])])
    if isinstance(layers[-1], SyncVectorEnv):
        layers += layers_of(layers[-1].envs[0])
    found = (
        mistake
        for depth, outer in enumerate(layers[:unchecked])
        for inner in layers[depth + 1 :]
        for mistake in _mistakes(outer, inner)
    )
    return list(dict.fromkeys(found))


def _mistakes(outer: Any, inner: Any) -> Iterator[str]:
    both_ours = is_stateful(outer) and is_stateful(inner)
    if both_ours and not (outer._is_stateless or inner._is_stateless):  # noqa: SLF001
        modes = [layer.metadata["autoreset_mode"].name for layer in (outer, inner)]
        if modes[0] != modes[1]:
            yield (
                f"{_name(outer)} takes the autoreset mode as {modes[0]}, and the {_name(inner)} "
                f"beneath it as {modes[1]}. Give autoreset_mode= to the innermost wrapper alone"
            )
    if both_ours and outer._paths and inner._paths and {*outer._paths}.isdisjoint(inner._paths):  # noqa: SLF001
        return
    match _name(outer), _name(inner):
        case "RecordTransitions", "RecordTransitions" if both_ours and outer.buffer is inner.buffer:
            yield "two RecordTransitions fill one buffer, which gets every step twice. Keep one"
        case "RecordTransitions", name if name in _NORMALIZERS and _records(outer, raw=True):
            yield (
                f"RecordTransitions is outside {name}, so the buffer will hold data scaled by "
                "statistics that go stale. Put it inside, and normalise each sample"
            )
        case name, "RecordTransitions" if name in _CHANGERS and _records(inner, raw=False):
            yield (
                f"{name} is outside the RecordTransitions of a rollout, which will not hold what "
                "the policy gets. Put that RecordTransitions outermost"
            )
        case name, "RecordTransitions" if isinstance(outer, VectorActionWrapper):
            yield (
                f"{name} is outside RecordTransitions, whose buffer will not hold the actions that "
                "the policy sent. Put it inside, or use vecprep's action wrappers"
            )
        case "RecordEpisodeStatistics", "NormalizeReward" if not is_stateful(outer):
            yield (
                "RecordEpisodeStatistics is outside NormalizeReward, so it reports scaled returns. "
                "Put it inside, or use vecprep's"
            )
        case "RecordEpisodeStatistics", name if is_stateful(outer) and _hides_rewards(inner, outer):
            yield (
                f"RecordEpisodeStatistics cannot see the raw rewards beneath {name}, which is "
                f"{type(inner).__module__}'s. Put it inside, or use vecprep's {name}"
            )
        case name, other if name == other and name in _NORMALIZERS:
            yield (
                f"{name} is outside {type(inner).__module__}.{other}, so the data are normalised "
                "twice. Keep one of them"
            )
        case "AugmentObservation", "NormalizeObservation" if getattr(
            outer, "_assumes_pixel_range", False
        ):
            yield (
                "AugmentObservation is outside NormalizeObservation, but its transform changes "
                "colours, and takes floats to lie from 0 to 1. Put it inside"
            )
        case "FrameStack", "AugmentObservation" if both_ours and _moves_each_frame(inner):
            yield (
                "FrameStack is outside AugmentObservation, so the frames of a stack are moved "
                "differently, which looks like motion. Put FrameStack inside, or pass "
                'redraw="episode"'
            )
        case "FrameStack", name if _stacks_frames(inner):
            yield f"FrameStack is outside {name}, which stacks frames already. Keep one of the two"


def _name(layer: Any) -> str:
    return kind_of(layer) if is_stateful(layer) else type(layer).__name__


def _records(wrapper: Any, *, raw: bool) -> bool:
    return is_stateful(wrapper) and core_of(cast(Any, wrapper).buffer).holds_raw_data == raw


def _hides_rewards(layer: Any, statistics: Any) -> bool:
    """Return whether another library's wrapper changes rewards before any of vecprep's has them."""
    names = _REWARD_CHANGERS if isinstance(layer, VectorEnv) else ["NormalizeReward"]
    first = statistics._first_changer  # noqa: SLF001
    return _name(layer) in names and (first is None or first not in layers_of(layer))


def _moves_each_frame(wrapper: Any) -> bool:
    def moves(transform: Any) -> bool:
        if isinstance(transform, Compose | OneOf):
            return any(map(moves, transform.transforms))
        return isinstance(transform, Crop | Translate | Flip | Rotate90)

    return not wrapper._per_episode and moves(wrapper.transform)  # noqa: SLF001


def _stacks_frames(layer: Any) -> bool:
    if beneath(layer)[-1] is layer and identify(layer).stacks_frames(layer):
        return True
    return _name(layer) in ("FrameStack", "FrameStackObservation")
