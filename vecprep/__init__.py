"""Everything between a vectorised environment and a learner."""

from vecprep import _migrations as _migrations
from vecprep import augment, envs, replay, schedules, state, stats, wrappers
from vecprep._arrays.backend import use_device_path
from vecprep._ops.threads import get_num_threads, set_num_threads
from vecprep.replay import gae
from vecprep.state import (
    import_normalizer,
    load,
    load_normalizer,
    load_state_dict,
    save,
    state_dict,
    sync,
)
from vecprep.stats import (
    Normalizer,
    RewardNormalizer,
    RunningMeanStd,
    ValueNormalizer,
    backward_discounted_sum,
)
from vecprep.wrappers import normalizer_of, set_training

__all__ = [
    "Normalizer",
    "RewardNormalizer",
    "RunningMeanStd",
    "ValueNormalizer",
    "augment",
    "backward_discounted_sum",
    "envs",
    "gae",
    "get_num_threads",
    "import_normalizer",
    "load",
    "load_normalizer",
    "load_state_dict",
    "normalizer_of",
    "replay",
    "save",
    "schedules",
    "set_num_threads",
    "set_training",
    "state",
    "state_dict",
    "stats",
    "sync",
    "use_device_path",
    "wrappers",
]
