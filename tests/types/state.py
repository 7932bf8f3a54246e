from pathlib import Path
from typing import assert_type

import gymnasium as gym
import torch

import vecprep
from vecprep.replay import DemoBuffer

normalizer, envs = vecprep.Normalizer(), gym.make_vec("CartPole-v1")

vecprep.save({"envs": envs, "more": {"normalizer": normalizer}}, Path("file"))
vecprep.load(normalizer, "file")
vecprep.load("file", normalizer)  # type: ignore[arg-type]
vecprep.save(envs, 3)  # type: ignore[arg-type]
vecprep.load_state_dict(envs, vecprep.state_dict(envs))
vecprep.sync(torch.nn.Sequential())
vecprep.sync(envs, group=0)  # type: ignore[arg-type]

assert_type(vecprep.load_normalizer("file", name="actor"), vecprep.Normalizer)
assert_type(vecprep.import_normalizer("file", library="sb3", clip=3.0), vecprep.Normalizer)
vecprep.import_normalizer("file", clips=3.0)  # type: ignore[call-arg]
vecprep.import_normalizer("file", library="sb2")  # type: ignore[arg-type]

assert_type(DemoBuffer([Path("a"), "b"], obs_keys="x").num_episodes, int)
assert_type(DemoBuffer("a", device="cpu", n_step=3).sample(8)["reward"], torch.Tensor)
DemoBuffer("a", splt="train")  # type: ignore[call-overload]
