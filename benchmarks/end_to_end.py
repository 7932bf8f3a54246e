"""Real envs under both normalising wrappers. The floor is the env with no wrapper."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np

import vecprep
from testing.timing import Call, Contest, Row
from vecprep.envs import make_procgen

NUM_ENVS = 64


def starpilot():
    return make_procgen("starpilot", NUM_ENVS)


def mujoco(task: str):
    import envpool

    return envpool.make_gymnasium(task, num_envs=NUM_ENVS, seed=0)


def random_stepper(env) -> Call:
    env.single_action_space.seed(0)
    samples = [env.single_action_space.sample() for _ in range(50 * NUM_ENVS)]
    actions = itertools.cycle(np.reshape(samples, (50, NUM_ENVS, *np.shape(samples[0]))))
    env.reset()
    for _ in range(100):  # past the first episodes, which all start together
        env.step(next(actions))
    return lambda: env.step(next(actions))


def contest(make) -> Contest:
    def wrapped(wrappers) -> Call:
        return random_stepper(wrappers.NormalizeReward(wrappers.NormalizeObservation(make())))

    peers = {"Gymnasium": wrapped(gym.wrappers.vector)}
    return Contest(wrapped(vecprep.wrappers), peers, random_stepper(make()))


def rows(device: str) -> list[Row]:
    envs = {
        "Procgen starpilot": starpilot,
        "MuJoCo HalfCheetah": partial(mujoco, "HalfCheetah-v4"),
        "MuJoCo Humanoid": partial(mujoco, "Humanoid-v4"),
    }
    return [
        Row(f"{name}, {NUM_ENVS} envs", partial(contest, make), steps=NUM_ENVS, rounds=201)
        for name, make in envs.items()
        if device == "cpu"
    ]
