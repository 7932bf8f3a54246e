"""`gae`, beside the loop over time that most PPO code has."""

from functools import partial

import vecprep
from testing.gae import advantages
from testing.gpu.case import Case
from testing.timing import Contest


def _build(steps: int, num_envs: int, device: str, tiny: bool):
    return advantages(*((5, 3) if tiny else (steps, num_envs)), device)


def _intrinsic(device: str, tiny: bool):
    rewards, *rest, terminated, truncated = _build(24, 4096, device, tiny).ours.args
    options = {"gamma": rewards.sigmoid(), "mask": ~terminated.roll(1, 0), "episodic": False}
    ours = partial(vecprep.gae, rewards, *rest, terminated, truncated, **options)
    return Contest(ours, floor=rewards.clone)


CASES = [
    Case(f"gae, {steps} x {num_envs}", partial(_build, steps, num_envs), launches=1, lean=True)
    for steps, num_envs in ((24, 4096), (128, 8))
] + [Case("gae, not episodic, 24 x 4096", _intrinsic, launches=1, lean=True)]
