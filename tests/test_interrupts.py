"""Every object under Ctrl-C, beside a saving thread, and as it arrives in another process."""

import multiprocessing
import pickle

import numpy as np
import pytest
import torch

import vecprep
from testing.interrupts import subjects
from testing.interrupts.subjects import CHANGES, SUBJECTS, Subject
from testing.interrupts.trials import TRIALS, digest, faults, state_of
from tests.released.pieces import plain

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
each_subject = pytest.mark.parametrize("name", SUBJECTS)


@each_subject
def test_a_few_random_moments(name):
    assert not list(faults(name, None, {"interrupt_a_change": 6, "save_during_a_change": 2}))


@pytest.mark.slow
@pytest.mark.parametrize("device", [None, "cpu"])
@each_subject
def test_more_random_moments(name, device):
    assert not list(faults(name, device, dict(zip(TRIALS, (50, 10, 5, 2), strict=True)), seed=1))


def test_the_trials_notice_a_careless_object(monkeypatch):
    def change(pair, t, _):
        for stats in pair.values():
            stats.update([t])

    def make(_):
        return {"one": vecprep.RunningMeanStd(), "two": vecprep.RunningMeanStd()}

    monkeypatch.setitem(SUBJECTS, "careless", Subject(make, change))
    found = "\n".join(faults("careless", None, dict.fromkeys(TRIALS[:2], 20)))
    assert "a part of the change" in found
    assert "never had that state" in found


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@each_subject
def test_an_object_and_its_batches_may_lie_in_read_only_memory(name):
    subject = SUBJECTS[name]
    original = subject.make(None)
    for t in range(CHANGES):
        buffers = []
        data = pickle.dumps(original, 5, buffer_callback=buffers.append)
        memory = bytearray if subject.parts else bytes  # Gymnasium's envs write to their arrays
        arrived = pickle.loads(data, buffers=[memory(buffer.raw()) for buffer in buffers])
        subject.change(original, t, np.copy)
        subject.change(arrived, t, read_only)
        assert state_of(arrived) == state_of(original)


DRAWS = {
    "transform": (0, lambda own: own(np.tile(subjects.frames(0), (8, 1, 1, 1)))),
    "replay": (3, lambda own: own.sample(40)),
    "prioritised replay": (3, lambda own: own.sample(40)),
    "demos": (0, lambda own: own.sample(40)),
    "rollout": (4, lambda own: [next(own.minibatches(1)) for _ in range(4)]),
    "phasic": (2, lambda own: [next(own.minibatches(4, flat=True)) for _ in range(8)]),
    "next-step stack": (0, lambda own: [own.reset()[0] for _ in range(8)]),
}


class Draws(torch.utils.data.IterableDataset):
    def __init__(self, obj, draw):
        self.obj, self.draw = obj, draw

    def __iter__(self):
        yield digest(plain(self.draw(self.obj)))


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_each_loader_worker_draws_anew_in_each_epoch(name):
    (changes, draw), obj = DRAWS[name], SUBJECTS[name].make(None)
    for t in range(changes):
        SUBJECTS[name].change(obj, t, np.copy)
    draw(obj)  # compiles
    forking = multiprocessing.get_context("fork")
    loader = torch.utils.data.DataLoader(
        Draws(obj, draw), None, num_workers=2, multiprocessing_context=forking
    )
    assert len({batch for _ in range(2) for batch in loader}) == 4
