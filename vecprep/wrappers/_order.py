"""Orders of wrappers that can only give wrong results, and their refusal."""

import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from vecprep._arrays import tree
from vecprep._arrays.backend import is_capturing
from vecprep._core import core_of
from vecprep._core.augment.ranges import parts_of
from vecprep._core.callers import callers
from vecprep._core.layers import is_stateless, layers_of
from vecprep._persistence.stateful import is_ours
from vecprep.augment import Crop, Flip, Rotate90, Translate
from vecprep.wrappers._episodes import UNMOVED
from vecprep.wrappers._simulators import beneath, identify

_NORMALIZERS = {"NormalizeObservation", "NormalizeReward"}
_REWARD_CHANGERS = {"NormalizeReward", "TransformReward", "ClipReward"}
_CHANGERS = {*_NORMALIZERS, *_REWARD_CHANGERS, "FrameStack", "AugmentObservation"}
_CHANGERS |= {"TransformObservation", "VectorObservationWrapper", "VectorRewardWrapper"}
_SYNONYMS = {"FrameStackObservation": "FrameStack", "VecFrameStack": "FrameStack"}
_SYNONYMS |= {"VecMonitor": "RecordEpisodeStatistics"}


class Mistake(NamedTuple):
    """What is wrong with the order of two wrappers.

    Some are wrong only while a setting is on, which `applies` tells. Those are *guards*: they pass
    when the stack is built, and are checked before each step.
    """

    message: str
    applies: Callable[[], bool] | None = None


class _InWorkers(NamedTuple):
    """Stands for a wrapper around each single env of an `AsyncVectorEnv`."""

    name: str
    envs: Any


def check_order(env: Any) -> list[Mistake]:
    """Refuse a misplaced wrapper, and return the guards.

    It checks `env`, and other libraries' wrappers beneath it. vecprep's next one checked the rest.
    """
    layers, guards = _all_layers(env), []
    for depth, outer in enumerate(layers):
        if depth and is_ours(outer):
            break
        for mistake in filter(None, (_mistake(outer, inner) for inner in layers[depth + 1 :])):
            if mistake.applies is None:
                raise ValueError(mistake.message)
            guards.append(mistake)
    return guards


def check_guards(guards: list[Mistake]) -> None:
    """Before a step, refuse each mistake that applies now."""
    for message, applies in guards:
        if applies and applies():
            (error := ValueError(message)).add_note(UNMOVED)
            raise error


def check_outer_wrappers(env: Any) -> None:
    """From within `env.reset`, check other libraries' wrappers around the whole stack."""
    holders = [variables.get("self") for variables in callers("reset")]
    outermost = next((x for x in holders[::-1] if any(y is env for y in layers_of(x))), env)
    if not is_ours(outermost):
        check_guards(check_order(outermost))


def _all_layers(env: Any) -> list[Any]:
    """List a stack's layers from the outside in, and then those of its first single env."""
    layers = layers_of(env)
    if isinstance(core := layers[-1], SyncVectorEnv):
        return layers + layers_of(core.envs[0])
    if isinstance(core, AsyncVectorEnv) and not core.closed:
        names = re.findall(r"<(\w+)(?=<)", core.call("__str__")[0])
        return layers + [_InWorkers(name, core) for name in names]
    return layers


def _mistake(outer: Any, inner: Any) -> Mistake | None:
    outside, inside, outer_is, inner_is = _name(outer), _name(inner), _kinds(outer), _kinds(inner)
    if is_ours(outer) and is_ours(inner):
        own, *modes = (x.metadata.get("autoreset_mode") for x in (outer, outer.env, inner))
        if modes[1] and own not in modes and not is_stateless(inner):
            return Mistake(
                f"{outside} takes the autoreset mode as {own.name}, and the {inside} beneath it "
                f"as {modes[1].name}. Give autoreset_mode= to the innermost wrapper alone"
            )
        if _are_apart(outer, inner):
            return None
    buffer, inner_buffer = _buffer_of(outer), _buffer_of(inner)
    if buffer is not None and buffer is inner_buffer:
        return Mistake("two RecordTransitions add every step twice to one buffer. Keep one")
    if buffer is not None and core_of(buffer).holds_raw_data and inner_is & _NORMALIZERS:
        return Mistake(
            f"RecordTransitions is outside {inside}, whose statistics change, so the buffer's data "
            "would go stale. Put it inside and normalise each sample, or freeze the normaliser",
            _Staleness(inner, buffer),
        )
    if inner_buffer is not None:
        is_rollout = not core_of(inner_buffer).holds_raw_data
        if is_rollout and outer_is & _CHANGERS:
            return Mistake(
                f"{outside} is outside the RecordTransitions of a rollout, which would not hold "
                "what the policy gets. Put that RecordTransitions outermost"
            )
        # A clipped action is one that the policy could have sent, which is all that replay needs.
        if "VectorActionWrapper" in outer_is and (is_rollout or "ClipAction" not in outer_is):
            return Mistake(
                f"{outside} is outside RecordTransitions, whose buffer would not hold the actions "
                "that the policy sent. Put it inside, or use vecprep's action wrappers"
            )
    if "RecordEpisodeStatistics" in outer_is and _hides_rewards(inner, outer):
        return Mistake(
            f"RecordEpisodeStatistics cannot see the raw rewards beneath {inside}, which is not "
            f"vecprep's. Put it inside, or use vecprep's {inside}"
            if is_ours(outer)
            else f"{outside} is outside NormalizeReward, so it reports scaled returns. Put it "
            "inside, or use vecprep's RecordEpisodeStatistics"
        )
    if outer_is & inner_is & _NORMALIZERS:
        return Mistake(f"{outside} is outside {inside}, so the data are normalised twice. Keep one")
    changes_colors = is_ours(outer) and getattr(outer, "_assumes_pixel_range", False)
    if changes_colors and "NormalizeObservation" in inner_is:
        return Mistake(
            "AugmentObservation is outside NormalizeObservation, but its transform changes "
            "colours, and takes floats to lie from 0 to 1. Put it inside"
        )
    if "FrameStack" in outer_is and _frames(outer) > 1:
        if "AugmentObservation" in inner_is and is_ours(inner) and _moves(inner):
            return Mistake(
                f"{outside} is outside AugmentObservation, so the frames of a stack are moved "
                "differently, which looks like motion. Put FrameStack inside, or pass "
                'redraw="episode"',
                partial(getattr, inner, "enabled"),
            )
        if _frames(inner) > 1:
            return Mistake(f"{outside} is outside {inside}, which stacks frames already. Keep one")
    return None


class _Staleness:
    """Tells whether what a normalising wrapper gives would differ from what a buffer holds."""

    def __init__(self, wrapper: Any, buffer: Any) -> None:
        self._wrapper, self._buffer = wrapper, buffer
        self._loads: int | None = None  # how often the buffer had been loaded at the last call
        self._statistics: list[bytes] = []  # as they were then

    def __call__(self) -> bool:
        if isinstance(wrapper := self._wrapper, _InWorkers):
            return any(wrapper.envs.get_attr("update_running_mean"))
        if not is_ours(wrapper):
            return getattr(wrapper, "update_running_mean", True)
        return not wrapper.normalizer.frozen and (wrapper.update_running_mean or self._has_moved())

    def _has_moved(self) -> bool:
        """Return whether another user of the statistics has changed them. It waits for a device."""
        if is_capturing():
            return False
        now = [x.table.read().tobytes() for x in core_of(self._wrapper).statistics().values()]
        loads = core_of(self._buffer).loads
        if now != self._statistics and loads == self._loads and len(self._buffer):
            return True
        self._statistics, self._loads = now, loads
        return False


def _name(layer: Any) -> str:
    return layer.name if isinstance(layer, _InWorkers) else type(layer).__name__


def _kinds(layer: Any) -> set[str]:
    """Return the names of a layer's classes, with other libraries' translated to vecprep's."""
    names = {_name(layer), *(cls.__name__ for cls in type(layer).__mro__)}
    if "VecNormalize" in names and "StackVecNormalize" not in names:  # that is only a view
        names.update(itertools.compress(sorted(_NORMALIZERS), (layer.norm_obs, layer.norm_reward)))
    return {_SYNONYMS.get(name, name) for name in names}


def _buffer_of(layer: Any) -> Any:
    return layer.buffer if is_ours(layer) and "RecordTransitions" in _kinds(layer) else None


def _are_apart(*wrappers: Any) -> bool:
    """Return whether two wrappers take different entries of the observations."""
    own, other = (x._paths if _buffer_of(x) is None else x.keys or () for x in wrappers)  # noqa: SLF001
    pairs = [*itertools.product(own, other), *itertools.product(other, own)]
    return bool(pairs) and all(key and not tree.is_under(path, key) for path, key in pairs)


def _hides_rewards(layer: Any, statistics: Any) -> bool:
    """Return whether a layer keeps the raw rewards from a `RecordEpisodeStatistics` outside it."""
    if not is_ours(statistics):
        # If a second one beneath the layer logs raw returns, the user wants these scaled.
        has_raw = any("RecordEpisodeStatistics" in _kinds(inner) for inner in layers_of(layer))
        return "NormalizeReward" in _kinds(layer) and not has_raw
    changers = _REWARD_CHANGERS if isinstance(layer, VectorEnv) else {"NormalizeReward"}
    return bool(_kinds(layer) & changers) and statistics._first_changer not in layers_of(layer)  # noqa: SLF001


def _moves(layer: Any) -> bool:
    """Return whether an `AugmentObservation` moves each step's images differently."""
    if layer.redraw == "episode":
        return False
    if isinstance(transform := layer.transform, Flip):
        return 0 < transform.p < 1
    return any(isinstance(part, Crop | Translate | Flip | Rotate90) for part in parts_of(transform))


def _frames(layer: Any) -> int:
    """Return how many frames a layer stacks: 1 if it does not."""
    if "FrameStack" not in _kinds(layer):
        return identify(layer).frames(layer) if beneath(layer)[-1] is layer else 1
    if isinstance(layer, _InWorkers):
        return layer.envs.get_attr("stack_size")[0]
    return getattr(layer, "size" if is_ours(layer) else "stack_size", 2)


def frames_in(env: Any, path: str) -> int:
    """Return how many frames one entry of an env's observations stacks."""
    return max(_frames(x) for x in _all_layers(env) if not is_ours(x) or path in x._paths)  # noqa: SLF001
