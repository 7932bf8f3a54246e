"""Everything between a vectorised environment and a learner."""

from vecprep._batch.backend import use_device_path
from vecprep._batch.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "set_num_threads", "use_device_path"]
