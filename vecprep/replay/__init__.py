"""Experience kept for later: n-step replay, demonstrations, and the rollouts of a phase."""

from vecprep.replay._buffer import ReplayBuffer
from vecprep.replay._mix import mix
from vecprep.replay._phasic import PhasicBuffer
from vecprep.replay._rollout import flatten_rollout, unflatten_rollout
from vecprep.replay._samples import Sample
from vecprep.replay.demos import DemoBuffer

__all__ = [
    "DemoBuffer",
    "PhasicBuffer",
    "ReplayBuffer",
    "Sample",
    "flatten_rollout",
    "mix",
    "unflatten_rollout",
]
