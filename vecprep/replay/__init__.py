"""Experience kept for later: n-step replay, demonstrations, and the rollouts of a phase."""

from vecprep.replay._flatten import flatten_rollout, unflatten_rollout
from vecprep.replay._gae import gae
from vecprep.replay._mix import mix
from vecprep.replay._phasic import PhasicBuffer
from vecprep.replay._prioritized import PrioritizedReplayBuffer
from vecprep.replay._replay import ReplayBuffer
from vecprep.replay._rollout import RolloutBuffer
from vecprep.replay._samples import (
    PrioritizedSample,
    PrioritizedSequenceSample,
    Sample,
    SequenceSample,
)
from vecprep.replay.demos import DemoBuffer

__all__ = [
    "DemoBuffer",
    "PhasicBuffer",
    "PrioritizedReplayBuffer",
    "PrioritizedSample",
    "PrioritizedSequenceSample",
    "ReplayBuffer",
    "RolloutBuffer",
    "Sample",
    "SequenceSample",
    "flatten_rollout",
    "gae",
    "mix",
    "unflatten_rollout",
]
