"""The host's time for a GPU call, with the kernels left out, beside the real rsl_rl's.

rsl_rl runs on tiny CPU tensors. On a GPU, both add the cost of their launches.
"""

import argparse
import os
from functools import partial
from typing import Any

os.environ["TRITON_INTERPRET"] = os.environ["OMP_NUM_THREADS"] = "1"  # before anything reads them

from rsl_rl.modules import EmpiricalDiscountedVariationNormalization, EmpiricalNormalization
from rsl_rl.storage import ReplayBuffer, RolloutStorage
from tensordict import TensorDict

from benchmarks import report
from testing.gpu import host_cost
from testing.gpu.host_cost import BUDGETS, ENVS, FEATURES, observations
from testing.timing import Call, measure

STEPS = 96  # of a rollout, which is then cleared


def learning(x: Any) -> Call:
    layer = EmpiricalNormalization(x.shape[1])
    return lambda: (layer.update(x), layer(x))


def normalizing(nested: bool = False) -> Call:
    x, rewards = observations(nested), host_cost.simulator().result[1]
    calls = [*map(learning, x.values() if nested else [x])]
    calls.append(partial(EmpiricalDiscountedVariationNormalization(()), rewards))
    return lambda: [call() for call in calls]


def transition(kind: Any) -> Any:
    step, (x, rewards, ended, *_) = kind.Transition(), host_cost.simulator().result
    step.observations = step.next_observations = TensorDict({"policy": x}, [ENVS])
    step.actions, step.rewards, step.dones, step.terminated = x, rewards, ended, ended
    step.values, step.actions_log_prob, step.distribution_params = rewards[:, None], rewards, ()
    return step


def rollout() -> Call:
    step = transition(RolloutStorage)
    storage = RolloutStorage("rl", ENVS, STEPS, step.observations, [FEATURES], "cpu")
    return whole_rollout(partial(storage.add_transition, step), storage.clear)


def whole_rollout(step: Call, clear: Call) -> Call:
    return lambda: (clear(), [step() for _ in range(STEPS)])


def replay(samples: bool) -> Call:
    buffer = ReplayBuffer(ENVS, 99 * ENVS, device="cpu")
    add = partial(buffer.add_transition, transition(ReplayBuffer))
    for _ in range(5):
        add()
    return partial(buffer.sample, 16, 3) if samples else add


ROLLOUT = "RecordTransitions, a rollout"
PEERS = {
    "nn.Normalize, learning": lambda: learning(observations()),
    "nn.Normalize, frozen": lambda: partial(EmpiricalNormalization(FEATURES), observations()),
    "both normalising wrappers": normalizing,
    "the same, with two entries": partial(normalizing, nested=True),
    "ValueNormalizer, update and use": lambda: learning(observations()[0][:, None]),
    ROLLOUT: rollout,
    "RecordTransitions, replay": partial(replay, samples=False),
    "ReplayBuffer.sample": partial(replay, samples=True),
}


def cells(name: str) -> list[str]:
    ours, steps = host_cost.warmed(BUDGETS[name].build), 1
    counts = len(host_cost.python_calls(ours)), len(host_cost.launches(ours))
    if name == ROLLOUT:
        ours, steps = whole_rollout(ours, ours.func.__self__.buffer.clear), STEPS
    with host_cost.kernels_left_out():
        seconds = measure({"ours": ours, "rsl_rl": PEERS[name]()}, rounds=15)
    durations = (report.duration(each / steps) for each in seconds.values())
    return [name, *map(str, counts), *durations, report.times(seconds["ours"] / seconds["rsl_rl"])]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--match", default="", help="only rows whose name holds this")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    args = parser.parse_args()
    if args.write and args.match:
        parser.error("--write replaces the whole table, so it cannot go with --match")
    head = ["call", "Python calls", "launches", "vecprep", "rsl_rl", "over rsl_rl's"]
    print(table := report.table(head, [cells(name) for name in PEERS if args.match in name]))
    if args.write:
        report.write(report.PAGE, {"host": table})


if __name__ == "__main__":
    main()
