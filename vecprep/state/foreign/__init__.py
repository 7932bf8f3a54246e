"""Statistics from other libraries' checkpoints. All but `import_normalizer` is internal."""

from vecprep.state.foreign._import import import_normalizer
from vecprep.state.foreign._unpickle import MAX_VALUES, OversizedError, RunsCodeError, unpickle

__all__ = ["MAX_VALUES", "OversizedError", "RunsCodeError", "import_normalizer", "unpickle"]
