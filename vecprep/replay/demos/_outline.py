"""What a file of demonstrations holds, without reading its arrays."""

from itertools import islice
from pathlib import Path
from typing import Any

from vecprep.replay.demos import _formats, _hdf5
from vecprep.replay.demos._entries import arrays_in

_MAX_KEYS = 200


def outline(file: Path) -> dict[str, Any]:
    """Internal: give a file's layout, episodes and splits, and its first episode's arrays."""
    with _hdf5.opened(file) as root:
        form, parent, episodes = _formats.find_episodes(root, None)
        groups = (_formats.group_of(parent, episode) for episode in episodes)
        first = next((group for group in groups if not _formats.is_blank(form, group)), None)
        arrays = () if first is None else islice(arrays_in(first), _MAX_KEYS)
        masks = _hdf5.child(root, "mask")
        return {
            "layout": form.name,
            "episodes": None if form.is_flat else len(episodes),
            "splits": _hdf5.in_natural_order(masks) if _hdf5.is_group(masks) else [],
            "keys": {
                path: {"shape": list(getattr(node, "shape", None) or ()), "dtype": str(node.dtype)}
                for path, node in arrays
            },
        }
