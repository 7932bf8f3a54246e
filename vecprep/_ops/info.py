"""Entries of `info` in a buffer. They share the store of the actions, so no kernel knows them."""

from typing import Any

from vecprep._arrays.backend import Batch

_ACTION, _INFO = "(action)", "(info)"


def join_info(action: Batch, info: Batch | None) -> Batch:
    """Return what the store of the actions takes."""
    return action if info is None else {_ACTION: action, _INFO: info}


def split_info(stored: Batch) -> dict[str, Any]:
    """Return the entries of a sample that come from that store."""
    if type(stored) is dict and _INFO in stored:
        return {"action": stored[_ACTION], "info": stored[_INFO]}
    return {"action": stored}
