"""The reward step, beside rsl_rl's formula."""

from functools import partial

import torch
from gymnasium.vector import AutoresetMode

import vecprep
from testing.free_env import FreeEnv
from testing.gpu.case import Case
from testing.timing import Call, Contest
from vecprep.wrappers import NormalizeReward


def _step_data(device: str, envs: int, shape: tuple[int, ...]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    rewards = 1 + 3 * torch.randn(envs, *shape, generator=generator)
    terminated, truncated = torch.rand(2, envs, generator=generator) < 0.1
    return [x.to(device, copy=True) for x in (rewards, terminated, truncated)]


def like_rsl_rl(rewards: torch.Tensor) -> Call:
    """Its formula, less its wait for the device. It knows no episodes, and does not clip."""
    returns = torch.zeros_like(rewards)
    mean, var, std = (rewards.new_ones(rewards.shape[1:]) for _ in range(3))
    count = rewards.new_zeros((), dtype=torch.int64)

    def step() -> torch.Tensor:
        returns.mul_(0.99).add_(rewards)
        batch_var, batch_mean = returns.var(0, correction=0), returns.mean(0)
        rate, gap = len(returns) / count.add_(len(returns)), batch_mean - mean
        mean.add_(rate * gap)
        var.add_(rate * (batch_var - var + gap * (batch_mean - mean)))
        return rewards / std.copy_(var.sqrt())

    return step


def _wrapped(
    envs: int,
    device: str,
    tiny: bool,
    *,
    tiny_envs: int = 37,
    axes: tuple[int, ...] = (),
    mode: AutoresetMode = AutoresetMode.NEXT_STEP,
    decay: float | None = None,
    **options: bool,
) -> Contest:
    rewards, terminated, truncated = _step_data(device, tiny_envs if tiny else envs, axes)
    env = FreeEnv(torch.zeros(len(rewards), 1))
    env.result = (None, rewards, terminated, truncated, {})
    wrapper = NormalizeReward(env, autoreset_mode=mode, **options)
    if decay:
        wrapper.return_rms = vecprep.RunningMeanStd(decay=decay, decay_per="sample")
    return Contest(partial(wrapper.step, None), {"rsl_rl": like_rsl_rl(rewards)}, rewards.clone)


def _masked(device: str, tiny: bool) -> Contest:
    rewards, dones, _ = _step_data(device, 37 if tiny else 4096, (11,))
    return Contest(partial(vecprep.RewardNormalizer(len(rewards)), rewards, dones, rewards > 0))


def _sampled(device: str, tiny: bool) -> Contest:
    rewards, scaler = _step_data(device, 37 if tiny else 8192, ())[0], vecprep.RewardNormalizer(1)
    scaler.stats.var = 0.3
    return Contest(partial(scaler.normalize, rewards), floor=rewards.clone)


CASES = [
    Case("rewards, 4096 envs", partial(_wrapped, 4096), launches=1),
    Case("rewards, 40960 envs", partial(_wrapped, 40960, tiny_envs=8200), launches=2),
    Case(
        "rewards, 4096 envs, SAME_STEP with decay",
        partial(_wrapped, 4096, mode=AutoresetMode.SAME_STEP, decay=0.999),
        launches=1,
    ),
    Case("rewards, 4096 envs, frozen", partial(_wrapped, 4096, update_running_mean=False), 1),
    Case("rewards, 4096 envs, each its scale", partial(_wrapped, 4096, per_env=True), launches=2),
    Case("rewards, 4096 x 3 objectives", partial(_wrapped, 4096, axes=(3,)), launches=2),
    Case("rewards, 4096 x 11 agents with a mask", _masked, launches=2),
    Case("rewards, 8192 from replay", _sampled, launches=1, lean=True),
]
