"""The operations that every implementation has."""

from typing import Any, TypeAlias

Implementation: TypeAlias = Any
