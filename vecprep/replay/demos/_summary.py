"""What a file of demonstrations holds, without reading its arrays."""

from itertools import islice
from pathlib import Path
from typing import Any

from vecprep.replay.demos import _formats, _hdf5
from vecprep.replay.demos._entries import arrays_in

_MAX_KEYS = 200


def summarize_file(file: Path) -> dict[str, Any]:
    """Return what `vecprep inspect` lists: a file's layout, episodes, splits and arrays."""
    with _hdf5.opened(file) as root:
        layout, parent, episodes = _formats.find_episodes(root, None)
        groups = (_formats.group_of(parent, episode) for episode in episodes)
        first = next((group for group in groups if not _formats.is_blank(layout, group)), None)
        arrays = () if first is None else islice(arrays_in(first), _MAX_KEYS)
        masks = _hdf5.child(root, "mask")
        return {
            "layout": layout.name,
            "episodes": None if layout.is_flat else len(episodes),
            "splits": _hdf5.in_natural_order(masks) if _hdf5.is_group(masks) else [],
            "keys": {
                path: {"shape": list(getattr(node, "shape", None) or ()), "dtype": str(node.dtype)}
                for path, node in arrays
            },
        }
