"""Every stateful object, and the numbered sequence of changes that it goes through."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import vecprep
from testing.subjects import demos, popart
from vecprep import augment, nn, replay, schedules, wrappers

ENVS = 2
CHANGES = 12  # enough for each ring to wrap around, and for each rollout and phase to end


@dataclass(frozen=True)
class Subject:
    make: Callable[[Any], Any]
    """Takes the device."""
    change: Callable[[Any, int, Callable[[Any], Any]], Any]
    """Takes the object, the change's number, and a function that puts an array on the device."""
    parts: Callable[[Any], list[Any]] | None = None
    """For wrappers, whose env cannot undo a step: the parts that must each change atomically."""


def numbers(t, *shape):
    return np.random.default_rng(t).normal(t, 1, (ENVS, *shape)).astype(np.float32)


def frames(t):
    return np.random.default_rng(t).integers(0, 256, (ENVS, 6, 6, 3), np.uint8)


def nested(t, put):
    return {"a": put(numbers(t, 3)), "b": put(frames(t))}


def stacked(t, put):
    """The last three frames, which never start anew, as if only the reward's episodes ended."""
    return {"a": put(numbers(t, 3)), "b": put(np.stack([frames(t + i) for i in range(3)], 1))}


def terminated(t):
    return np.array([t % 3 == 2, t % 4 == 3])


def add(buffer, t, put, obs=nested):
    action, flags = {"arm": put(numbers(t, 2)), "grip": put(np.full(ENVS, t))}, terminated(t)
    buffer.add(
        obs(t, put), action, put(numbers(t)), obs(t + 1, put), put(flags), put(flags & False)
    )


def add_or_sample(buffer, t, put, obs=nested):
    return buffer.sample(4) if t % 4 == 3 else add(buffer, t - t // 4, put, obs)


def prioritise(buffer, t, put):
    if t % 5 == 4:
        index = copy.deepcopy(buffer).sample(3)["index"]
        return buffer.update_priorities(index, put(np.float32([1, 2, 3]) * t))
    return add_or_sample(buffer, t - t // 5, put)


def roll_out(buffer, t, put):
    match t % 6:
        case 3:
            buffer.finish(lambda obs: obs["a"][:, 0])
        case 4:
            list(buffer.minibatches(2))
        case 5:
            buffer.clear()
        case _:
            add(buffer, t, put)


def phase(buffer, t, put):
    match t % 4:
        case 2:
            list(buffer.minibatches(1))
        case 3:
            buffer.end_phase()
        case _:
            buffer.add(nested(t, lambda x: put(x[None])), put(numbers(t)[None]))


def scale_rewards(scaler, t, put):
    if t % 3 == 2:
        return scaler.rollout(
            put(numbers(t, 3).T), put(np.stack([terminated(t + i) for i in range(3)]))
        )
    return scaler(put(numbers(t)), put(terminated(t)))


class Cameras(gym.Env):
    """Ends after three steps, and never shows the same twice."""

    observation_space = gym.spaces.Dict(
        a=gym.spaces.Box(-np.inf, np.inf, (3,)), b=gym.spaces.Box(0, 255, (6, 6, 3), np.uint8)
    )
    action_space = gym.spaces.Discrete(1)
    shown = steps = 0

    def show(self):
        self.shown += 1
        return {"a": numbers(self.shown, 3)[0], "b": frames(self.shown)[0]}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        return self.show(), float(self.shown), self.steps == 3, False, {}


class Tensors(gym.vector.VectorWrapper):
    """Gymnasium's NumpyToTorch cannot take final observations."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return {key: torch.tensor(x) for key, x in obs.items()}, info

    def step(self, actions):
        obs, *flags, info = self.env.step(actions.numpy())
        return {key: torch.tensor(x) for key, x in obs.items()}, *map(torch.tensor, flags), info


def stack(mode, device):
    envs = gym.vector.SyncVectorEnv([Cameras] * ENVS, autoreset_mode=mode)
    if device:
        envs = Tensors(envs)
    envs = wrappers.RecordTransitions(envs, replay.ReplayBuffer(ENVS, 5, device=device, seed=0))
    envs = wrappers.AugmentObservation(envs, augment.Crop(1), keys="b", redraw="episode", seed=0)
    envs = wrappers.FrameStack(envs, 2)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))


def play(envs, t, put):
    return envs.step(put(np.zeros(ENVS, int))) if t % 8 else envs.reset(seed=0)


def learned(envs):
    buffer = copy.deepcopy(envs.env.env.env.env.buffer)
    transitions = buffer.sample(64) if len(buffer) else None
    return [envs.normalizer.state_dict(), envs.env.normalizer.state_dict(), transitions]


@cache
def _demos():
    return demos()


def _replay(kind, **options):
    return lambda device: kind(ENVS, 4, n_step=2, device=device, seed=0, **options)


SUBJECTS = {
    "moments": Subject(
        lambda _: vecprep.RunningMeanStd(3), lambda stats, t, put: stats.update(put(numbers(t, 3)))
    ),
    "normalizer": Subject(
        lambda _: vecprep.Normalizer(decay=0.9), lambda own, t, put: own(nested(t, put))
    ),
    "rewards": Subject(lambda _: vecprep.RewardNormalizer(ENVS), scale_rewards),
    "values": Subject(
        lambda _: vecprep.ValueNormalizer(3), lambda own, t, put: own.update(put(numbers(t, 3)))
    ),
    "module": Subject(
        lambda _: nn.Normalize(3), lambda own, t, _: own(torch.from_numpy(numbers(t, 3)))
    ),
    "popart": Subject(
        lambda _: popart(), lambda own, t, _: own.update(torch.from_numpy(numbers(t, 1)))
    ),
    "discount": Subject(
        lambda _: schedules.AdaptiveDiscount(0.5), lambda own, t, _: own.update(10 + t)
    ),
    "transform": Subject(
        lambda _: augment.Compose(augment.Crop(1), augment.Cutout(1, 3), seed=0),
        lambda own, t, put: own(put(frames(t))),
    ),
    "replay": Subject(_replay(replay.ReplayBuffer), add_or_sample),
    "stacked replay": Subject(
        _replay(replay.ReplayBuffer, frame_stack={"b": 3}),
        lambda own, t, put: add_or_sample(own, t, put, stacked),
    ),
    "prioritised replay": Subject(_replay(replay.PrioritizedReplayBuffer), prioritise),
    "demos": Subject(lambda _: copy.deepcopy(_demos()), lambda own, *_: own.sample(4)),
    "rollout": Subject(
        lambda device: replay.RolloutBuffer(ENVS, 3, device=device, seed=0), roll_out
    ),
    "phasic": Subject(lambda device: replay.PhasicBuffer(2, device=device, seed=0), phase),
    "next-step stack": Subject(lambda device: stack("NextStep", device), play, learned),
    "same-step stack": Subject(lambda device: stack("SameStep", device), play, learned),
}
