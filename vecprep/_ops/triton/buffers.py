"""The steps of buffers on a GPU: those of torch, with kernels for their parts."""

from functools import partial

from vecprep._ops.torch import buffers as reference
from vecprep._ops.triton import priorities, replay, writing

_KERNELS = reference.Modules(writing, replay, priorities)

bind_add = partial(reference.bind_add, ops=_KERNELS)
bind_sample = partial(reference.bind_sample, ops=_KERNELS)
bind_update = partial(reference.bind_update, ops=_KERNELS)
bind_slots = partial(reference.bind_slots, ops=_KERNELS)
