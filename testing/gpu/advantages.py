"""`gae`, beside the loop over time that most PPO code has."""

from functools import partial

from testing.gae import advantages
from testing.gpu.case import Case


def _build(steps: int, num_envs: int, device: str, tiny: bool):
    return advantages(*((5, 3) if tiny else (steps, num_envs)), device)


CASES = [
    Case(f"gae, {steps} x {num_envs}", partial(_build, steps, num_envs), launches=1, lean=True)
    for steps, num_envs in ((24, 4096), (128, 8))
]
