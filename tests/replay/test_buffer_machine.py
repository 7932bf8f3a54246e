"""Under any run of calls, every sample equals what a plain list of episodes gives."""

import copy
import itertools
import pickle
import warnings

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import vecprep.state
from tests.replay.reference import Episode, expected_windows, windows_in
from vecprep.replay import ReplayBuffer

EVENTS = ["step"] * 6 + ["masked", "terminated", "truncated", "both", "reset"]


def observe(codes):
    """Nest unique codes, so that no single leaf tells two observations apart."""
    codes = np.array(codes)
    low, high = (codes % 2).astype(np.uint8), (codes // 2).astype(np.float32)
    return {"actor": np.stack([low] * 3, 1), "critic": (high,)}


def codes_of(obs):
    return obs["actor"][:, 2] + 2 * obs["critic"][0]


def machine(path, file):
    class Machine(RuleBasedStateMachine):
        @initialize(num_envs=st.integers(1, 3), capacity=st.integers(1, 7), n=st.integers(1, 9))
        def start(self, num_envs, capacity, n):
            self.make = lambda device: ReplayBuffer(num_envs, capacity, n_step=n, device=device)
            self.buffer = ReplayBuffer(num_envs, capacity, n_step=n, device=path.device, seed=0)
            self.buffer.gamma = self.gamma = 0.5
            self.episodes = [[] for _ in range(num_envs)]
            self.codes = itertools.count(1)

        @rule(
            steps=st.lists(st.tuples(*[st.sampled_from(EVENTS)] * 3), min_size=1, max_size=4),
            says_first=st.booleans(),
        )
        def add(self, steps, says_first):
            for events in steps:
                rows = [self.advance(*pair) for pair in zip(self.episodes, events, strict=False)]
                obs, action, reward, next_obs, ends, cuts, mask, first = zip(*rows, strict=True)
                self.buffer.add(
                    path.put(observe(obs)),
                    path.put({"arm": list(action), "grip": [[-a] for a in action]}),
                    path.put(list(reward), np.float64),
                    path.put(observe(next_obs)),
                    path.put(list(ends)),
                    path.put(list(cuts)),
                    mask=None if all(mask) else path.put(list(mask)),
                    first=path.put(list(first)) if says_first else None,
                )

        def advance(self, episodes, event):
            if event == "masked":
                return 0, 0, np.nan, 0, True, True, False, True
            last = episodes[-1] if episodes else None
            if event == "reset" or not last or last.terminated or last.truncated:
                episodes.append(Episode([next(self.codes)]))
            obs, code = episodes[-1].observations[-1], next(self.codes)
            flags = event in ("terminated", "both"), event in ("truncated", "both")
            episodes[-1].step(code + 7, code % 17 - 8, code, *flags)
            return obs, code + 7, code % 17 - 8, code, *flags, True, event == "reset"

        @rule(gamma=st.sampled_from([0.0, 0.25, 0.5, 1.0]))  # so that sums are exact
        def set_gamma(self, gamma):
            self.buffer.gamma = self.gamma = gamma

        @rule(how=st.sampled_from(["file", "state_dict", "pickle", "deepcopy"]))
        def reload(self, how):
            old, new = self.buffer, self.make(path.device)
            if how == "file":
                vecprep.state.save(old, file)
                vecprep.state.load(new, file)
            elif how == "state_dict":
                on_host = self.make(None)
                on_host.load_state_dict(old.state_dict())
                new.load_state_dict(on_host.state_dict())
            else:
                new = pickle.loads(pickle.dumps(old)) if how == "pickle" else copy.deepcopy(old)
            if len(old):
                np.testing.assert_equal(path.get(new.sample(9)), path.get(old.sample(9)))
            self.buffer = new

        @invariant()
        def samples_match_the_lists(self):
            buffer, expected = self.buffer, set()
            for episodes in self.episodes:
                expected |= expected_windows(episodes, buffer.n_step, self.gamma, buffer.capacity)
            assert len(buffer) == len(expected)
            if expected:
                batch = path.get(buffer.sample(30 * len(expected)))
                assert (batch["action"]["grip"][:, 0] == -batch["action"]["arm"]).all()
                batch.update({key: codes_of(batch[key]) for key in ("obs", "next_obs")})
                assert windows_in({**batch, "action": batch["action"]["arm"]}) == expected

    return Machine


def test_samples_equal_plain_lists(path, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "obs keeps differing")
        run_state_machine_as_test(
            machine(path, tmp_path / "buffer.safetensors"),
            settings=settings(max_examples=40, stateful_step_count=25),
        )
