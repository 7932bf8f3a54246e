"""Each trial disturbs one change at one moment, and says what is wrong afterwards, or None."""

import hashlib
import json
import random
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import Path

import torch

import vecprep
from testing.fuzz.targets import read_states
from testing.interrupts.moments import at_moment, interrupted
from testing.interrupts.subjects import CHANGES, SUBJECTS
from vecprep._persistence.saved import to_state_dict

_HEAD_START = 0.01  # seconds: a save that waits for no lock has read a small state by then
_DEADLINE = 60


def _as_json(value):
    return value.hex() if isinstance(value, bytes) else value.tolist()


def digest(data):
    text = json.dumps(data, sort_keys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()


def state_of(stateful):
    return digest(vecprep.state_dict(stateful))


def state_in(file):
    return digest(to_state_dict(lambda: {"pieces": read_states(file)}))


class Trials:
    """One subject's undisturbed history, and the trials that are held against it."""

    def __init__(self, name, device, file, other_thread):
        self.subject, self.device = SUBJECTS[name], device
        self.file, self.other_thread = file, other_thread
        self.after(CHANGES)  # compiles
        stateful = self.after(0)
        self.states, self.parts, self.moments = [state_of(stateful)], [self.parts_of(stateful)], []
        for t in range(CHANGES):
            self.moments.append(at_moment(None, None, self.change(stateful, t)))
            self.states.append(state_of(stateful))
            self.parts.append(self.parts_of(stateful))

    def change(self, stateful, t):
        put = (lambda x: torch.from_numpy(x.copy())) if self.device else (lambda x: x)
        return lambda: self.subject.change(stateful, t, put)

    def after(self, changes):
        stateful = self.subject.make(self.device)
        for t in range(changes):
            self.change(stateful, t)()
        return stateful

    def parts_of(self, stateful):
        parts = self.subject.parts
        return list(map(digest, parts(stateful))) if parts else [state_of(stateful)]

    def check_usable(self, stateful):
        """Require that no lock was left taken, and that the state loads."""
        self.other_thread.submit(vecprep.save, stateful, self.file).result(_DEADLINE)
        vecprep.load(self.after(0), self.file)

    def interrupt_a_change(self, t, share):
        stateful = self.after(t)
        interrupted(int(share * self.moments[t]), self.change(stateful, t))
        torch.set_grad_enabled(True)  # Ctrl-C can cut torch's own no_grad short
        for part, *allowed in zip(self.parts_of(stateful), *self.parts[t : t + 2], strict=True):
            if part not in allowed:
                return "it holds a part of the change"
        self.check_usable(stateful)
        if self.subject.parts:
            return None
        for later in range(t + (state_of(stateful) != self.states[t]), CHANGES):
            self.change(stateful, later)()
        return None if state_of(stateful) == self.states[-1] else "it does not go on as it should"

    def save_during_a_change(self, t, share):
        stateful, saves = self.after(t), []

        def save(_):
            saves.append(self.other_thread.submit(vecprep.save, stateful, self.file))
            wait(saves, _HEAD_START)

        at_moment(int(share * self.moments[t]), save, self.change(stateful, t))
        if not saves:  # this time the change took a shorter way
            return None
        saves[0].result(_DEADLINE)
        vecprep.load(self.after(0), self.file)
        return None if state_in(self.file) in self.states[t : t + 2] else "it never had that state"

    def interrupt_a_load(self, t, share):
        vecprep.save({"one": self.after(CHANGES - 1), "two": self.after(2)}, self.file)
        whole, both = ({"one": self.after(t), "two": self.after(t)} for _ in range(2))
        before = state_of(whole)
        moments = at_moment(None, None, lambda: vecprep.load(whole, self.file))
        # Reading the file comes first and changes nothing, so look closest at the end.
        interrupted(int((1 - share**2) * moments), lambda: vecprep.load(both, self.file))
        torch.set_grad_enabled(True)
        if state_of(both) not in (before, state_of(whole)):
            return "it holds a part of the file"
        return self.check_usable(both["one"])

    def interrupt_a_save(self, t, share):
        stateful = self.after(t + 1)
        moments = at_moment(None, None, lambda: vecprep.save(stateful, self.file))
        vecprep.save(self.after(t), self.file)
        interrupted(int(share * moments), lambda: vecprep.save(stateful, self.file))
        if state_in(self.file) not in self.states[t : t + 2]:
            return "the file is neither the old one nor the new"
        return self.check_usable(stateful)


TRIALS = ("interrupt_a_change", "save_during_a_change", "interrupt_a_load", "interrupt_a_save")


def faults(name: str, device: str | None, counts: dict[str, int], seed: int = 0) -> Iterator[str]:
    """Run so many trials of each kind on a subject. With a device, it takes the torch path."""
    draws = random.Random(seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(1) as other_thread,
        vecprep.use_device_path() if device else nullcontext(),
    ):
        trials = Trials(name, device, Path(folder, "state"), other_thread)
        for kind, count in counts.items():
            for _ in range(count):
                t, share = draws.randrange(CHANGES), round(draws.random(), 4)
                if fault := getattr(trials, kind)(t, share):
                    yield f"{name} on {device or 'the host'}, {kind}({t}, {share}): {fault}"
