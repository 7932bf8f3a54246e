"""Statistics from other libraries' checkpoints. All but `import_normalizer` is internal."""

from vecprep.state.foreign._checkpoint import is_hdf5
from vecprep.state.foreign._import import import_normalizer
from vecprep.state.foreign._libraries import LIBRARIES, Library
from vecprep.state.foreign._unpickle import RunsCodeError, unpickle

__all__ = ["LIBRARIES", "Library", "RunsCodeError", "import_normalizer", "is_hdf5", "unpickle"]
