"""Recording an env's steps in a rollout and in a replay buffer."""

from functools import partial

import gymnasium as gym
import torch

from testing.free_env import FreeEnv
from testing.gpu.case import Case
from testing.timing import Contest
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers import RecordTransitions

_STEPS = 24


def _simulator(nested: bool, device: str, tiny: bool) -> tuple[FreeEnv, object]:
    """Return an env and an action. A termination and a truncation have final observations."""
    rand = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    num_envs, widths = (5, (3, 7)) if tiny else (4096, (48, 235))

    def observe():
        obs = {key: rand(num_envs, n).to(device) for key, n in zip("ab", widths, strict=True)}
        return obs if nested else obs["b"]

    env = FreeEnv(observe(), ending=1)
    obs, rewards, terminated, *_ = env.result
    env.result = obs, rewards.float(), terminated, terminated.roll(1), {"final_obs": observe()}
    action = rand(num_envs, 12).to(device)
    if nested:
        env.single_action_space = gym.spaces.Tuple([env.single_action_space] * 2)
    return env, (action, terminated.long()) if nested else action


def _recording(kind: type, nested: bool, device: str, tiny: bool) -> Contest:
    env, action = _simulator(nested, device, tiny)
    envs = RecordTransitions(env, kind(env.num_envs, _STEPS, device=device, seed=0))
    envs.reset()
    return Contest(
        partial(_step, envs, action), floor=torch.zeros(env.num_envs, 235, device=device).clone
    )


def _step(envs: RecordTransitions, action: object) -> None:
    envs.step(action)


def _recorded(contest: Contest) -> object:
    buffer = contest.ours.args[0].buffer
    if isinstance(buffer, ReplayBuffer):
        return buffer.sample(40)
    buffer.finish(lambda obs: (obs["b"] if isinstance(obs, dict) else obs)[:, 0])
    return list(buffer.minibatches(2))


CASES = [
    Case(
        f"record {what}, 4096 x {sizes}",
        partial(_recording, kind, nested),
        launches=2,
        shows=_recorded,
    )
    for kind, what in ((RolloutBuffer, "a rollout"), (ReplayBuffer, "replay"))
    for nested, sizes in ((False, "235"), (True, "(48 and 235)"))
]
