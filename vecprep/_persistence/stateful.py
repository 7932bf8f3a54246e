"""The protocol by which every object hands out its state and takes one back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Protocol, Self

from vecprep._arrays.backend import is_compiling
from vecprep._persistence.interrupts import Commit, all_of
from vecprep._persistence.loading import Visit, current_visit, load_atomically
from vecprep._persistence.locks import lock
from vecprep._persistence.pickling import own_class
from vecprep._persistence.saved import (
    State,
    from_state_dict,
    is_same,
    large_keys_by_kind,
    reporting_damage,
    to_state_dict,
)
from vecprep.pickles import Lock

upgrades: list[Callable[[Any, State], State]] = []
"""Each takes an object and a saved state, and returns today's state. `_migrations` adds them."""


class StatefulObject(Protocol):
    """What can be saved: a `Stateful`, or a torch module, whose `state_dict` is torch's."""

    def _locks(self) -> tuple[Lock, ...]: ...

    def _get_state(self) -> State: ...

    def _prepare_load(self, state: State) -> Commit: ...


def is_ours(obj: object) -> bool:
    """Return whether an object is one of vecprep's, and does not merely forward to one."""
    return any("_prepare_load" in vars(cls) for cls in type(obj).__mro__)


class Stateful(ABC):
    """An object that can be saved and loaded. Whatever changes its state holds `_lock`."""

    _lock: Lock
    _large_arrays: ClassVar[tuple[str, ...]] = ()
    """The keys, at any depth of the state, of arrays that are too large to copy.

    `_get_state` may put any view or tensor there. What `_prepare_load` gets may still be in its
    file: it may use only `shape` and `dtype`, and asks for the rest with a `Transfer`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        obj = super().__new__(cls)
        # The lock is made here since unpickling calls no __init__. torch.compile cannot make one.
        if not is_compiling():
            # CPython's default instance dict gets three times slower once `vars` has been called.
            object.__setattr__(obj, "__dict__", {"_lock": Lock()})
        return obj

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls._large_arrays and own_class(cls) is cls:
            large_keys_by_kind[cls.__name__] = cls._large_arrays

    def _locks(self) -> tuple[Lock, ...]:
        """Return the locks that a save or a load takes.

        The first is held while the state is half changed, so the thread that has it may not save.
        The others only keep other threads out, as during an env's step.
        """
        return (self._lock,)

    @abstractmethod
    def _get_state(self) -> State:
        """Return the state. Arrays may be views, since the locks are held until it is written."""

    @abstractmethod
    def _prepare_load(self, state: State) -> Commit:
        """Check a state, which may be anything, and return the commit that loads it.

        The commit may keep the arrays, which are writable. A missing entry or one of the wrong
        type may simply raise what Python raises: `prepare_load` reports it as damage.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, as plain data that pickle and `torch.save` can store."""
        return to_state_dict(lambda: get_states({"": self}, asked=self)[""])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state from `state_dict`. If it does not fit, raise and change nothing."""
        unpacked = from_state_dict(state)
        load_atomically(lambda: prepare_load(self, unpacked))


def new_lock() -> Any:
    """Return a lock, or None under `torch.compile`, which cannot make one."""
    return None if is_compiling() else Lock()


def locked(lock: Lock) -> AbstractContextManager[Any]:
    """Return the lock, or a no-op under `torch.compile`, which cannot trace one."""
    return nullcontext() if is_compiling() else lock


def kind_of(obj: object) -> str:
    """Return the name that an object's state is saved under: that of its class in vecprep."""
    name = own_class(type(obj)).__name__
    return type(obj).__name__ if name in ("Stateful", "Transform") else name


def kinds_loaded_by(obj: object) -> tuple[str, ...]:
    """Return an object's own kind, and then those that its class lists in `_also_loads`."""
    return kind_of(obj), *getattr(type(obj), "_also_loads", ())


def get_state(obj: StatefulObject) -> State:
    """Return an object's state with its kind. An object that holds others calls this for each."""
    lock(obj)
    if id(obj) not in (states := current_visit().states):
        states[id(obj)] = obj, {"kind": kind_of(obj), **obj._get_state()}  # noqa: SLF001
    return states[id(obj)][1]


def get_states(objects: dict[str, StatefulObject], asked: object = None) -> dict[str, State]:
    """Return the states by name. A subclass that extends `state_dict` is refused unless `asked`."""
    visit = Visit()
    # From the outside in, as a step takes the wrappers' locks.
    states = visit.run(lambda: {name: get_state(objects[name]) for name in reversed(objects)})
    for obj, _ in visit.states.values():
        cls: Any = type(obj)
        is_extended = isinstance(obj, Stateful) and cls.state_dict is not own_class(cls).state_dict
        if is_extended and obj is not asked:
            raise TypeError(
                f"what {cls.__name__}.state_dict adds would be left out: call that method itself, "
                "give it another name and store its part beside this state, or pickle the object"
            )
    return {name: states[name] for name in objects}


def prepare_load(obj: StatefulObject, state: Any) -> Commit:
    """Check a state from `get_state` against an object, and return the commit that loads it."""
    expected = kind_of(obj)
    found = state.get("kind") if isinstance(state, Mapping) else None
    if not isinstance(found, str) or found not in kinds_loaded_by(obj):
        what = f"that of a {found}" if isinstance(found, str) else "something else"
        if isinstance(state, Mapping) and "pieces" in state:
            what = "one from vecprep.state_dict: give that to vecprep.load_state_dict"
        raise ValueError(f"expected the state of a {expected}, got {what}")
    lock(obj)
    with reporting_damage(f"the state of the {expected}"):
        if id(obj) in (states := current_visit().states):
            if not is_same(states[id(obj)][1], state):
                raise ValueError(
                    f"one {expected} is named twice, with two different states: leave one name out"
                )
            return all_of()
        states[id(obj)] = obj, state
        for upgrade in upgrades:
            state = upgrade(obj, state)
        return obj._prepare_load(state)  # noqa: SLF001
