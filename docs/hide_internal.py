"""Keeps methods that are only for vecprep's other packages out of the API reference."""

from typing import Any

import griffe


class HideInternal(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name, member in list(cls.members.items()):
            if member.docstring and member.docstring.value.startswith("Internal"):
                cls.del_member(name)
