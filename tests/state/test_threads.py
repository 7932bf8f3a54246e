"""Saves beside other threads, signal handlers and forks."""

import io
import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest

import vecprep
from tests.replay.test_buffer import fill
from tests.state.test_save import Holder, trained
from vecprep._core import core_of
from vecprep._persistence import locks
from vecprep._persistence.stateful import get_state, prepare_load
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from vecprep.wrappers import NormalizeObservation, NormalizeReward


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state"


def stack(**shared):
    envs = gym.make_vec("CartPole-v1", 8, "sync", {"autoreset_mode": "SameStep"})
    return NormalizeReward(NormalizeObservation(envs, **shared))


def test_a_stack_is_saved_between_two_steps(file):
    envs = stack()
    envs.reset(seed=0)
    envs.step(np.zeros(8, int))
    counts = {envs.return_rms.count: envs.env.obs_rms.count}
    with ThreadPoolExecutor(1) as saver:
        for _ in range(20):
            saving = saver.submit(vecprep.save, envs, file)
            while not saving.done():
                envs.step(np.zeros(8, int))
                counts[envs.return_rms.count] = envs.env.obs_rms.count
            saving.result()
            vecprep.load(loaded := stack(), file)
            assert counts[loaded.return_rms.count] == loaded.env.obs_rms.count


class Outer(Holder):
    """Changes together with the object that it holds, and locks from the outside in."""

    def __init__(self):
        self.content, self.inner = 0, Holder(0)

    def change(self):
        with self._lock:
            self.content += 1
            time.sleep(0.002)
            with self.inner._lock:
                self.inner.content += 1

    def _get_state(self):
        return {"content": self.content, "inner": get_state(self.inner)}

    def _prepare_load(self, state):
        return prepare_load(self.inner, state["inner"])


@pytest.mark.parametrize("order", [1, -1])
def test_locks_taken_in_any_order_do_not_deadlock(order):
    outer, stop = Outer(), threading.Event()
    objects = dict([("outer", outer), ("inner", outer.inner)][::order])

    def keep_changing():
        while not stop.wait(0.0005):
            outer.change()

    (changer := threading.Thread(target=keep_changing, daemon=True)).start()
    try:
        for _ in range(10):
            time.sleep(0.001)
            states = vecprep.state_dict(objects)["pieces"]
            assert states["outer"]["content"] == states["inner"]["content"]
    finally:
        stop.set()
        changer.join()


class Restless(Holder):
    """Changes whenever it is looked at, as a CUDA graph in another thread would make it."""

    def _get_state(self):
        self.content += 1
        return super()._get_state()


@pytest.mark.parametrize("content", [0, np.zeros(3)])
def test_a_change_that_takes_no_lock_is_noticed(file, content):
    file.write_bytes(b"old")
    with pytest.raises(RuntimeError, match="kept changing"):
        vecprep.save(Restless(content), file)
    assert [entry.read_bytes() for entry in file.parent.iterdir()] == [b"old"]


def test_a_save_in_the_middle_of_this_threads_own_change_raises(file):
    vecprep.save(normalizer := trained(1), file)
    with core_of(normalizer).lock, pytest.raises(RuntimeError, match="signal handler"):
        vecprep.save({"other": trained(2), "busy": normalizer}, file)
    assert vecprep.load_normalizer(file).stats.mean == 1


def test_a_save_while_the_envs_step_is_of_the_step_before(file):
    envs = stack()
    envs.reset(seed=0)
    step = envs.unwrapped.step
    envs.unwrapped.step = lambda actions: (vecprep.save(envs, file), step(actions))[1]
    envs.step(np.zeros(8, int))
    assert vecprep.load_normalizer(file).stats.count == 8


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_save_finds_no_lock_taken(file):
    normalizer, inside, go_on = trained(1), threading.Event(), threading.Event()

    class Slow(Holder):
        def _get_state(self):
            inside.set()
            go_on.wait()
            return {}

    with ThreadPoolExecutor(1) as saver:
        saving = saver.submit(vecprep.save, {"slow": Slow(), "normalizer": normalizer}, file)
        inside.wait()
        child = multiprocessing.get_context("fork").Process(target=normalizer, args=([[2.0]],))
        child.start()
        go_on.set()
        child.join(60)
        child.kill()
    saving.result()
    assert child.exitcode == 0


@pytest.mark.parametrize("kind", [ReplayBuffer, RolloutBuffer])
def test_a_buffer_that_changes_while_it_is_pickled_is_refused(kind):
    buffer = fill(kind(2, 9), 3, width=10_000)

    class Slow(io.BytesIO):
        def write(self, data):
            fill(buffer, 1 if not self.tell() else 0, width=10_000)
            return super().write(data)

    with pytest.raises(RuntimeError, match=r"changed while .* vecprep\.save"):
        pickle.dump(buffer, Slow())


def holds_in_a_child(check):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def changing_holders():
    outer = Outer()
    return outer.change, lambda: vecprep.state_dict(outer) and outer.content == outer.inner.content


def adding_frames():
    buffer, no = PrioritizedReplayBuffer(1, 100), np.zeros(1, bool)
    frames = np.zeros((1, 64, 64, 3), np.uint8)
    return lambda: buffer.add(frames, no, no, frames, no, no), lambda: buffer.sample(2)


def stepping_a_stack():
    endless = gym.make_vec("Pendulum-v1", 8, "sync", max_episode_steps=10**9)
    envs = NormalizeReward(NormalizeObservation(endless))
    envs.reset(seed=0)

    def step():
        envs.step(np.zeros((8, 1), np.float32))

    return step, lambda: step() or envs.env.obs_rms.count == envs.return_rms.count + 8


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("make", [changing_holders, adding_frames, stepping_a_stack])
def test_a_child_forked_while_a_thread_changes_an_object_finds_it_whole(make):
    (change, is_whole), stop = make(), threading.Event()

    def keep_changing():
        while not stop.is_set():
            change()

    change()
    assert is_whole()
    with ThreadPoolExecutor(1) as other:
        changing = other.submit(keep_changing)
        try:
            assert [holds_in_a_child(is_whole) for _ in range(5)] == [True] * 5
        finally:
            stop.set()
    changing.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_two_threads_that_fork_within_their_steps_do_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(locks, "_FORK_PATIENCE", 0.05)
    both_inside = threading.Barrier(2)

    def fork_under(holder):
        with holder._lock:
            both_inside.wait()
            return holds_in_a_child(lambda: True)

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(fork_under, [Holder(), Holder()], timeout=60))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_step_that_waits_for_the_fork_hangs_neither_side(monkeypatch):
    monkeypatch.setattr(locks, "_FORK_PATIENCE", 0.05)
    envs, inside, go_on = stack(), threading.Event(), threading.Event()
    envs.reset(seed=0)
    before, step = vecprep.state_dict(envs), envs.unwrapped.step
    envs.unwrapped.step = lambda actions: (inside.set(), go_on.wait(60), step(actions))[2]
    with ThreadPoolExecutor(1) as other:
        stepping = other.submit(envs.step, np.zeros(8, int))
        inside.wait()
        is_whole = holds_in_a_child(lambda: vecprep.state_dict(envs) == before)
        go_on.set()
    stepping.result()
    assert is_whole
