"""Under any run of calls, every sample equals what a plain list of episodes gives."""

import copy
import itertools
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import vecprep.state
from testing.paths import KERNELS
from tests.replay.reference import Episode, expected_sequences, held, sequences_in, windows_in
from vecprep._arrays.tree import map_leaves
from vecprep.replay import PrioritizedReplayBuffer, ReplayBuffer

EVENTS = ["step"] * 6 + ["masked", "terminated", "truncated", "both", "reset"]


def observe(histories, frames):
    """Nest the last codes of each env, so that no single leaf tells two observations apart."""
    codes = np.array(histories)
    low, high = (codes % 2).astype(np.uint8), (codes // 2).astype(np.float32)
    return {
        "actor": np.stack([low[:, -frames[0] :].repeat(2, 1)] * 3, 1),  # [env, 3, frames x 2]
        "critic": (high[:, None, -frames[1] :],),
    }


def codes_of(obs):
    return obs["actor"][..., 2, -1] + 2 * obs["critic"][0][..., 0, -1]


def machine(path, file):
    class Machine(RuleBasedStateMachine):
        @initialize(
            num_envs=st.integers(1, 3),
            capacity=st.integers(1, 7),
            n=st.integers(1, 9),
            frames=st.sampled_from([(1, 1), (1, 1), (3, 1), (3, 2)]),
            prioritized=st.booleans(),
            objectives=st.sampled_from([1, np.array([1, -2])]),
            watched=st.sampled_from([None, (2, "full"), (3, "cross")]),
        )
        def start(self, num_envs, capacity, n, frames, prioritized, objectives, watched):
            options = {"n_step": n}
            if max(frames) > 1:
                counts = {"actor": frames[0], "critic": frames[1]}
                options |= {"frame_stack": counts, "stack_axis": -1}
            self.options, self.capacity = options | {"num_envs": num_envs}, capacity
            self.prioritized, self.largest, self.watched = prioritized, None, watched
            self.buffer = self.make(device=path.device, seed=0)
            self.buffer.gamma = self.gamma = 0.5
            self.n_step, self.frames, self.objectives = n, frames, objectives
            self.episodes = [[] for _ in range(num_envs)]
            self.codes, self.histories = itertools.count(1), {0: (0, 0, 0)}
            self.priorities, self.indices, self.lost = {}, {}, set()  # by action

        def make(self, **more):
            kind = partial(PrioritizedReplayBuffer, alpha=0.5, epsilon=0)
            kind = kind if self.prioritized else ReplayBuffer
            return kind(capacity=self.capacity, **self.options, **more)

        def new_code(self, earlier):
            code = next(self.codes)
            self.histories[code] = (*earlier[-2:], code)
            return code

        def observed(self, codes):
            return observe([self.histories[code] for code in codes], self.frames)

        @rule(
            steps=st.lists(st.tuples(*[st.sampled_from(EVENTS)] * 3), min_size=1, max_size=4),
            says_first=st.booleans(),
        )
        def add(self, steps, says_first):
            for events in steps:
                rows = [self.advance(*pair) for pair in zip(self.episodes, events, strict=False)]
                obs, action, reward, next_obs, terminated, truncated, mask, first = zip(
                    *rows, strict=True
                )
                self.buffer.add(
                    path.put(self.observed(obs)),
                    path.put({"arm": list(action), "grip": [[-a] for a in action]}),
                    path.put(np.multiply.outer(reward, self.objectives), np.float64),
                    path.put(self.observed(next_obs)),
                    path.put(list(terminated)),
                    path.put(list(truncated)),
                    mask=None if all(mask) else path.put(list(mask)),
                    first=path.put(list(first)) if says_first else None,
                )

        def advance(self, episodes, event):
            if event == "masked":
                return 0, 0, np.nan, 0, True, True, False, True
            last = episodes[-1] if episodes else None
            if event == "reset" or not last or last.terminated or last.truncated:
                padding = next(self.codes), next(self.codes)  # any frames may start a stack
                episodes.append(Episode([self.new_code(padding)]))
            obs = episodes[-1].observations[-1]
            code = self.new_code(self.histories[obs])
            flags = event in ("terminated", "both"), event in ("truncated", "both")
            episodes[-1].step(code + 7, code % 17 - 8, code, *flags)
            self.priorities[code + 7] = self.largest or 1
            return obs, code + 7, code % 17 - 8, code, *flags, True, event == "reset"

        def held(self):
            fitting = (held(own, self.capacity, max(self.frames)) for own in self.episodes)
            return [[(e, t) for e, t in own if e.actions[t] not in self.lost] for own in fitting]

        def starts(self):
            return {e.actions[t]: (e, t) for own in self.held() for e, t in own}

        @rule(more=st.integers(0, 3), prioritized=st.booleans(), by_file=st.booleans())
        def grow(self, more, prioritized, by_file):
            self.lost = self.priorities.keys() - self.starts().keys()
            self.capacity += more
            self.prioritized |= prioritized
            old, self.buffer = self.buffer, self.make(device=path.device)
            if by_file:
                vecprep.state.save(old, file)
                vecprep.state.load(self.buffer, file)
            else:
                self.buffer.load_state_dict(old.state_dict())

        @rule(gamma=st.sampled_from([0.0, 0.25, 0.5, 1.0]))  # so that sums are exact
        def set_gamma(self, gamma):
            self.buffer.gamma = self.gamma = gamma

        @rule(n_step=st.integers(1, 9))
        def set_n_step(self, n_step):
            self.buffer.n_step = self.n_step = n_step

        @precondition(lambda self: self.indices)
        @rule(changes=st.lists(st.tuples(st.integers(0, 99), st.sampled_from([-2, 0.5, 1.5]))))
        def update_priorities(self, changes):
            known, starts = sorted(self.indices), self.starts()  # with those long overwritten
            chosen = [(known[~(place % len(known))], value) for place, value in changes]
            self.buffer.update_priorities(
                path.put([self.indices[action] for action, _ in chosen], np.int64),
                path.put([value for _, value in chosen], np.float32),
            )
            for action, value in chosen:
                if action in starts:
                    self.priorities[action] = abs(value)
                    self.largest = max(self.largest or 0, abs(value))

        @rule(how=st.sampled_from(["file", "in place", "state_dict", "pickle", "deepcopy", "copy"]))
        def reload(self, how):
            old, new = self.buffer, self.make(device=path.device)
            if how in ("file", "in place"):
                new = new if how == "file" else copy.deepcopy(old)
                vecprep.state.save(old, file)
                vecprep.state.load(new, file)
            elif how == "state_dict":
                on_host = self.make()
                on_host.load_state_dict(old.state_dict())
                new.load_state_dict(on_host.state_dict())
            else:
                new = (
                    pickle.loads(pickle.dumps(old)) if how == "pickle" else getattr(copy, how)(old)
                )
            if len(old):
                np.testing.assert_equal(path.get(new.sample(9)), path.get(old.sample(9)))
            self.buffer = new

        def decoded(self, batch):
            """Check what a batch holds twice over, and reduce it to codes."""
            assert (batch["action"]["grip"][..., 0] == -batch["action"]["arm"]).all()
            plain = {**batch, "action": batch["action"]["arm"]}
            for key in ("obs", "next_obs"):
                plain[key] = codes_of(batch[key]).astype(int)
                whole = self.observed(plain[key].ravel().tolist())
                np.testing.assert_array_equal(batch[key]["actor"].ravel(), whole["actor"].ravel())
                np.testing.assert_array_equal(
                    np.ravel(batch[key]["critic"]), whole["critic"][0].flat
                )
            if np.ndim(self.objectives):
                plain["reward"] = batch["reward"][..., 0]
                assert (batch["reward"][..., 1] == -2 * plain["reward"]).all()
            if self.prioritized:
                actions = plain["action"].reshape(len(batch["index"]), -1)[:, 0].tolist()
                for action, index in zip(actions, batch["index"].tolist(), strict=True):
                    assert self.indices.setdefault(action, index) == index
                masses = np.sqrt([self.priorities[action] for action in actions])
                np.testing.assert_allclose(batch["weight"], (masses.min() / masses) ** 0.4, 1e-5)
            return plain

        @rule(length=st.integers(1, 9), ends=st.sampled_from(["pad", "full", "cross"]))
        def sequences_match_the_lists(self, length, ends):
            expected = expected_sequences(self.held(), length, ends)
            if expected:
                count = 3 if path.name == "fused" else 40 * len(expected)
                batch = path.get(self.buffer.sample_sequences(count, length, ends=ends))
                rows = np.unique(batch["action"]["arm"][:, 0], return_index=True)[1]
                found = sequences_in(self.decoded(map_leaves(lambda _, x: x[rows], batch)))
                assert found <= expected if path.name == "fused" else found == expected
                return
            with pytest.raises(ValueError, match=r"empty buffer|lower length"):  # noqa: PT012
                assert not self.buffer.sample_sequences(1, length, ends=ends)["mask"].any()
                len(self.buffer)  # a device that has once found a window reports late

        @invariant()
        def one_kind_of_sequence_stays_right(self):
            if self.watched and path.name != "fused":  # the interpreter is too slow
                self.sequences_match_the_lists(*self.watched)

        @invariant()
        def samples_match_the_lists(self):
            expected = {e.window(t, self.n_step, self.gamma) for e, t in self.starts().values()}
            assert len(self.buffer) == len(expected)
            if expected:
                batch = path.get(self.buffer.sample(30 * len(expected)))
                assert windows_in(self.decoded(batch)) == expected

    return Machine


def run(path, file, examples, steps):
    limits = settings(max_examples=examples, stateful_step_count=steps)
    run_state_machine_as_test(machine(path, file), settings=limits)


@pytest.mark.slow
def test_samples_equal_plain_lists(path, tmp_path):
    run(path, tmp_path / "buffer.safetensors", 40, 25)


@pytest.mark.slow
def test_the_kernels_samples_equal_plain_lists(tmp_path):
    with KERNELS.active():
        run(KERNELS, tmp_path / "buffer.safetensors", 5, 8)
