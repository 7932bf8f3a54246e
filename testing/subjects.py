"""A small stateful object of every kind: how to make it, and how to put it to work once."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import h5py
import numpy as np
import torch

import vecprep
from vecprep import augment, nn, replay, schedules, wrappers

SAMPLES = np.array([[0, 1], [10, 3]], np.float32)
FRAMES = np.arange(2 * 6 * 6 * 3, dtype=np.uint8).reshape(2, 6, 6, 3)


@dataclass(frozen=True)
class Recipe:
    """How to make a stateful object, and a use that changes its state."""

    make: Callable[[], Any]
    use: Callable[[Any], Any]

    def used(self):
        self.use(stateful := self.make())
        return stateful


class Counter(gym.Env):
    """Shows its step number in every pixel, pays 1 a step, and terminates after two."""

    observation_space = gym.spaces.Box(0, 255, (4, 4, 1), np.uint8)
    action_space = gym.spaces.Discrete(1)
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros((4, 4, 1), np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.full((4, 4, 1), self.steps, np.uint8), 1.0, self.steps == 2, False, {}


def stack():
    env = gym.vector.SyncVectorEnv([Counter] * 2)
    env = wrappers.AugmentObservation(env, augment.Crop(1, fill="edge"), redraw="episode", seed=0)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env, channel_axis=-1), gamma=0.5)


def play(env):
    env.unwrapped.reset()  # beneath the wrappers, so that they go on from what was loaded
    return [env.step(np.zeros(2, int))[:2] for _ in range(2)]


def logged():
    env = wrappers.ClipReward(gym.vector.SyncVectorEnv([Counter] * 2), 2, 3)
    return wrappers.RecordEpisodeStatistics(wrappers.TransformReward(env, np.negative))


def nested_batch():
    return {"robot": (SAMPLES, np.array([4.0, 8.0])), "id": np.array([1, 2])}


def add_and_sample(buffer):
    for step in range(3):
        obs, next_obs = ({"x": SAMPLES + time} for time in (step, step + 1))
        terminated, truncated = np.array([step == 1, False]), np.zeros(2, bool)
        actions, rewards = np.array([step, step]), np.full(2, 10.0**step)
        buffer.add(obs, actions, rewards, next_obs, terminated, truncated)
    return buffer.sample(16)


def recorder():
    env = gym.vector.SyncVectorEnv([Counter] * 2)
    return wrappers.RecordTransitions(env, replay.ReplayBuffer(2, 4, seed=0))


def record(env):
    env.reset()
    env.step(np.zeros(2, int))
    return env.buffer.sample(16)


def demos(seed=0):
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(f"{folder}/demos.hdf5", "w") as file:
            file["data/demo_0/obs/x"] = file["data/demo_0/actions"] = SAMPLES
            file["data/demo_0/rewards"] = file["data/demo_0/dones"] = [0, 1]
        return replay.DemoBuffer(f"{folder}/demos.hdf5", gamma=0.5, seed=seed, progress=False)


def stack_frames(env):
    env.reset()
    return env.step(np.zeros(2, int))[0]


def add_stacks(buffer):
    """Stacks of two frames, of which each shows its step's number."""
    for step in range(3):
        obs, next_obs = (np.tile([time, time + 1], (2, 1)) for time in (step, step + 1))
        buffer.add(obs, np.zeros(2), np.ones(2), next_obs, np.zeros(2, bool), np.zeros(2, bool))
    return buffer.sample(16)


def prioritise(buffer):
    batch = add_and_sample(buffer)
    buffer.update_priorities(batch["index"], np.where(batch["action"] == 2, 8.0, 1.0))
    return batch


def roll_out(buffer):
    if buffer.full:
        batches = list(buffer.minibatches(1))
        buffer.clear()
        return batches
    buffer.add(SAMPLES, np.zeros(2), np.array([1.0, 2.0]), SAMPLES + 1, [True, False], [False] * 2)
    if buffer.full:
        buffer.finish(lambda obs: obs[:, 0], gamma=0.5)
    return None


def fill_phase(buffer):
    if buffer.add(FRAMES[None], SAMPLES[:1]):
        batches = list(buffer.minibatches(1))
        buffer.end_phase()
        return batches
    return None


def popart():
    head = nn.PopArt(2)
    torch.nn.init.ones_(head.weight)
    torch.nn.init.zeros_(head.bias)
    return head


RECIPES = {
    "moments": Recipe(lambda: vecprep.RunningMeanStd(2), lambda stats: stats.update(SAMPLES)),
    "normalizer": Recipe(
        lambda: vecprep.Normalizer(keys="robot", clip=3.0, decay=0.5),
        lambda normalizer: normalizer(nested_batch()),
    ),
    "rewards": Recipe(
        lambda: vecprep.RewardNormalizer(2, gamma=0.5),
        lambda scaler: scaler(np.array([2.0, 6.0]), np.array([False, True])),
    ),
    "values": Recipe(lambda: vecprep.ValueNormalizer(2), lambda values: values.update(SAMPLES)),
    "discount": Recipe(
        lambda: schedules.AdaptiveDiscount(0.5, momentum=0.5), lambda gamma: gamma.update(10)
    ),
    "transform": Recipe(lambda: augment.Crop(2, seed=0), lambda crop: crop(FRAMES)),
    "stack": Recipe(stack, play),
    "logged": Recipe(logged, lambda env: (play(env), list(env.return_queue))),
    "replay": Recipe(
        lambda: replay.ReplayBuffer(2, 8, n_step=2, gamma=0.5, seed=0), add_and_sample
    ),
    "stacked": Recipe(lambda: replay.ReplayBuffer(2, 8, frame_stack=2, seed=0), add_stacks),
    "prioritised": Recipe(
        lambda: replay.PrioritizedReplayBuffer(2, 8, alpha=1.0, seed=0), prioritise
    ),
    "rollout": Recipe(lambda: replay.RolloutBuffer(2, 1, seed=0), roll_out),
    "frames": Recipe(
        lambda: wrappers.FrameStack(gym.vector.SyncVectorEnv([Counter] * 2), 3), stack_frames
    ),
    "recorder": Recipe(recorder, record),
    "demos": Recipe(demos, lambda buffer: buffer.sample(16)),
    "phasic": Recipe(lambda: replay.PhasicBuffer(2, seed=0), fill_phase),
    "module": Recipe(lambda: nn.Normalize(2), lambda module: module(torch.from_numpy(SAMPLES))),
    "scaler": Recipe(
        lambda: nn.SkrlScaler(2, "cpu"), lambda own: own(torch.from_numpy(SAMPLES), train=True)
    ),
    "popart": Recipe(popart, lambda head: head.update(torch.tensor([[0.0], [10.0]]))),
}
