"""The MuJoCo example with Gymnasium's normalising wrappers in vecprep's place, and its flags."""

import tyro
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward
from torch import nn

import mujoco_ppo as example
import vecprep
from vecprep.nn import Normalize


def main(options: example.Options) -> None:
    options.out.mkdir(parents=True, exist_ok=True)
    envs = example.make_envs(options.env, example.NUM_ENVS, options.seed * example.NUM_ENVS)
    envs = NormalizeObservation(envs)
    agent, curve = example.train(NormalizeReward(envs, gamma=example.GAMMA), options)
    front = Normalize.from_normalizer(vecprep.import_normalizer(envs))
    example.report(nn.Sequential(front, agent.actor).eval(), curve, options)


if __name__ == "__main__":
    main(tyro.cli(example.Options))
