"""Experience kept for later: n-step replay, demonstrations, and the rollouts of a phase."""

from vecprep.replay._phasic import PhasicBuffer
from vecprep.replay._rollout import flatten_rollout, unflatten_rollout

__all__ = ["PhasicBuffer", "flatten_rollout", "unflatten_rollout"]
