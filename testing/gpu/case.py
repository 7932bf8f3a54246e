"""What a case is, and the list of all cases."""

import importlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from testing.timing import Contest

# A case module has the name of the kernels' module, and a list `CASES`.
_KERNELS = Path(__file__).parents[2] / "vecprep" / "_ops" / "triton"


@dataclass(frozen=True)
class Race:
    """One call that a user would make, at the benchmark's size and at a tiny one."""

    name: str
    build: Callable[[str, bool], Contest]
    """From a device and whether to be tiny, makes the same seeded objects and data each time."""
    _: KW_ONLY
    at_least: float | None = None
    """The speed-up over the fastest peer that a GPU should reach in eager calls."""
    within: float | None = None
    """The multiple of a copy's time that a GPU should stay under in a graph."""
    eager_only: tuple[str, ...] = ("kornia",)
    """How the names begin of the contenders that no graph can capture."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Case(Race):
    """A race whose kernels are also compared with the host, counted and compiled for each target.

    `ours` returns tensors, nested or not, that show all it did, and launches nothing but the call
    under test. The floor is a plain copy.
    """

    launches: int
    """The most kernels and torch operations in one call."""
    lean: bool = False
    """Whether a call may allocate no more than its output and a tenth."""
    shows: Callable[[Contest], object] | None = None
    """For a call that returns nothing, such as `add`: reads back what the calls so far did."""


def all_cases() -> list[Case]:
    names = sorted({path.stem for path in _KERNELS.iterdir()} - {"__init__"})
    listed = [name for name in names if Path(__file__).with_name(f"{name}.py").exists()]
    return [
        case for name in listed for case in importlib.import_module(f"testing.gpu.{name}").CASES
    ]
