"""The memory of buffers: allocating, checking, saving and loading it."""
