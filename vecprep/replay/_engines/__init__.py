"""The engines of the buffers: what `RecordTransitions` and `mix` reach through `core_of`."""
