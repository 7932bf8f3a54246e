"""The cases. Right values come from the definitions, and so do those of the peers' conventions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from testing.conformance.libraries import VECTOR, Scripted

NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP

CONVENTIONS = {
    "prior": "The statistics start from a made-up sample of weight 1e-4, mean 0 and variance 1.",
    "unbiased": "The variance is the unbiased one, divided by n - 1.",
    "cut": "The running return restarts before a terminal reward is added, not after.",
    "goes on": "The running return goes on across a truncation.",
    "final": "A final observation is normalised but not learned from.",
}
HAS_PRIOR = ("gymnasium", "stable_baselines3")


@dataclass(frozen=True)
class Case:
    topic: str
    statement: str
    right: Sequence[float]
    run: Callable[..., Sequence[float]]
    needs: str
    """The method or autoreset mode without which the case does not apply."""
    conventions: dict[str, tuple[str, Sequence[float]]] = field(default_factory=dict)
    """By package: which convention, and what it should give."""


CASES: list[Case] = []


def case(topic, statement, right, needs="start", **conventions):
    def add(run):
        CASES.append(Case(topic, statement, right, run, needs, conventions))
        return run

    return add


def two_pass(values, weights=None):
    values = np.ravel(values).astype(np.float64)
    mean = np.average(values, weights=weights)
    return mean, np.average((values - mean) ** 2, weights=weights)


def with_prior(values, priors=1):
    """Two more samples, at -1 and 1, have the prior's mean and variance."""
    return two_pass([*np.ravel(values), -1, 1], [1] * np.size(values) + [5e-5 * priors] * 2)


def variance_conventions(values, priors=1):
    return {
        **dict.fromkeys(HAS_PRIOR, ("prior", with_prior(values, priors))),
        "ray": ("unbiased", (two_pass(values)[0], np.var(np.float64(values), ddof=1))),
    }


def after(library, *batches, space=VECTOR, decay=None):
    """Return the mean and variance after some batches."""
    library.start(space) if decay is None else library.start_decayed(space, decay)
    for batch in batches:
        library.feed(np.reshape(batch, (-1, *space.shape)).astype(space.dtype))
    return [*library.moments()[0], *library.moments()[1]]


MOMENTS = "Running moments"
STREAM = np.random.default_rng(0).normal(10_000, 1, (200, 64)).astype(np.float32)


@case(
    MOMENTS,
    "Mean and variance after a batch of four 0s and a batch of four 10s",
    (5, 25),
    **variance_conventions([0] * 4 + [10] * 4),
)
def spread_between_batches(library):
    return after(library, [0] * 4, [10] * 4)


@case(
    MOMENTS,
    "Mean and variance when one worker has seen [0, 0], another [10, 10], and they merge",
    (5, 25),
    "merge",
    **variance_conventions([0, 0, 10, 10], priors=2),
)
def merging(library):
    other = type(library)()
    after(library, [0, 0])
    after(other, [10, 10])
    library.merge(other)
    return [*library.moments()[0], *library.moments()[1]]


@case(
    MOMENTS,
    "Output for the very first sample, a 3",
    (0,),
    **dict.fromkeys(HAS_PRIOR, ("prior", ((3 - with_prior(3)[0]) / with_prior(3)[1] ** 0.5,))),
)
def first_sample(library):
    library.start(VECTOR)
    return library.feed(np.float32([[3]]))[0]


@case(MOMENTS, "Growth of a count of 2^27 by eight float32 samples", (8,))
def large_count(library):
    after(library, [1, 2])
    library.set_count(2**27)
    library.feed(np.ones((8, 1), np.float32))
    return [library.moments()[2] - 2**27]


@case(
    MOMENTS,
    "Variance of 12,800 float32 samples with mean 10,000 and standard deviation 1",
    two_pass(STREAM)[1:],
    **{name: (why, value[1:]) for name, (why, value) in variance_conventions(STREAM).items()},
)
def large_mean(library):
    return after(library, *STREAM)[1:]


@case(
    MOMENTS,
    "The same with a decay of 0.9999 a sample",
    two_pass(STREAM, np.repeat(0.9999 ** (64 * np.arange(200.0)[::-1]), 64))[1:],
    "start_decayed",
)
def large_mean_with_decay(library):
    return after(library, *STREAM, decay=0.9999)[1:]


@case(
    MOMENTS,
    "Mean and variance after [0, 0] and [6, 6], with the older batch at half weight",
    (4, 8),
    "start_decayed",
)
def decay(library):
    return after(library, [0, 0], [6, 6], decay=0.5**0.5)


@case(MOMENTS, "Means of two features, [1, NaN, 3] and [1, 2, 3]", (2, 2))
def one_nan(library):
    return after(library, [[1, 1], [np.nan, 2], [3, 3]], space=Box(-9, 9, (2,)))[:2]


@case(MOMENTS, "Mean of a feature [1, 2, 3] beside one that is always infinite", (2,))
def infinite_neighbour(library):
    return after(library, [[np.inf, 1], [np.inf, 2], [np.inf, 3]], space=Box(-9, 9, (2,)))[1:2]


@case(
    MOMENTS,
    "Output for a uint8 pixel of 50, after 500 each of 0 and 200",
    ((50 - two_pass([0, 200] * 500 + [50])[0]) / two_pass([0, 200] * 500 + [50])[1] ** 0.5,),
)
def uint8_pixels(library):
    after(library, [0, 200] * 500, space=Box(0, 255, (1,), np.uint8))
    return library.feed(np.uint8([[50]]))[0]


REWARDS = "Reward scaling"
GOES_ON, TERMINATES, TRUNCATES = (1.0, False, False), (1.0, True, False), (1.0, False, True)


def reward_wrapper(library, script, count=1, mode=SAME_STEP):
    env, rms = library.wrap_rewards([Scripted(script) for _ in range(count)], mode, 0.5)
    env.reset()
    return env, rms


def returns_taken(library, script):
    """Each step adds one value to the statistics; the growth of their sum tells which."""
    env, rms = reward_wrapper(library, script)
    sums = [0.0]
    for _ in script:
        library.step(env)
        sums.append(float(rms.mean) * rms.count)
    return np.diff(sums)


@case(
    REWARDS,
    "Returns that the statistics take for rewards 1, 1, 1 (terminated), at gamma 0.5",
    (1, 1.5, 1.75),
    "wrap_rewards",
    gymnasium=("cut", (1, 1.5, 1)),
)
def termination(library):
    return returns_taken(library, [GOES_ON, GOES_ON, TERMINATES])


@case(
    REWARDS,
    "The same for rewards 1, 1 (truncated), 1",
    (1, 1.5, 1),
    "wrap_rewards",
    gymnasium=("goes on", (1, 1.5, 1.75)),
)
def truncation(library):
    return returns_taken(library, [GOES_ON, TRUNCATES, GOES_ON])


def first_reward_conventions(reward, count):
    scaled = reward / (with_prior([reward] * count)[1] + 1e-8) ** 0.5
    return {"gymnasium": ("prior", (scaled,)), "stable_baselines3": ("prior", (min(scaled, 10),))}


@case(
    REWARDS,
    "Output for the first reward of a single env, a 1",
    (1,),
    "wrap_rewards",
    **first_reward_conventions(1, 1),
)
def first_reward(library):
    return library.step(reward_wrapper(library, [GOES_ON])[0])[0]


@case(
    REWARDS,
    "Output when three envs all start with a reward of 0.1",
    (0.1,),
    "wrap_rewards",
    **first_reward_conventions(0.1, 3),
)
def equal_first_rewards(library):
    return library.step(reward_wrapper(library, [(0.1, False, False)], 3)[0])[0][:1]


@case(REWARDS, "Number of finite outputs for rewards 1, NaN, 1, 1", (3,), "wrap_rewards")
def nan_reward(library):
    env, _ = reward_wrapper(library, [GOES_ON, (np.nan, False, False), GOES_ON, GOES_ON])
    return [sum(np.isfinite(library.step(env)[0][0]) for _ in range(4))]


WRAPPERS = "Wrappers and autoreset"
TWO_STEPS = [GOES_ON, TERMINATES]


def count_after(library, env, rms, steps):
    for _ in range(steps):
        library.step(env)
    return [rms.count]


@case(WRAPPERS, "Rewards counted in 6 calls with two-step episodes, `NEXT_STEP`", (4,), NEXT_STEP)
def reset_steps(library):
    return count_after(library, *reward_wrapper(library, TWO_STEPS, 1, NEXT_STEP), 6)


@case(WRAPPERS, "Rewards counted in 12 calls on two such envs, `SAME_STEP`", (24,), SAME_STEP)
def same_step_rewards(library):
    return count_after(library, *reward_wrapper(library, TWO_STEPS, 2), 12)


@case(
    WRAPPERS,
    "Observations counted over one such episode and the next reset, `SAME_STEP`",
    (4,),
    SAME_STEP,
    stable_baselines3=("final", (3,)),
)
def final_observation_counts(library):
    env, rms = library.wrap_observations([Scripted(TWO_STEPS)], SAME_STEP)
    env.reset()
    return count_after(library, env, rms, 2)


@case(
    WRAPPERS,
    "Distance of the final observation in `info` from its normalised value, `SAME_STEP`",
    (0,),
    SAME_STEP,
)
def final_observation_is_normalised(library):
    env, rms = library.wrap_observations([Scripted(TWO_STEPS)], SAME_STEP)
    env.reset()
    library.step(env)
    return abs(library.step(env)[1] - (102 - rms.mean) / np.sqrt(rms.var))


@case(
    WRAPPERS,
    "Observations counted when one of two envs is reset, `DISABLED`",
    (1,),
    AutoresetMode.DISABLED,
)
def partial_reset(library):
    env, rms = library.wrap_observations([Scripted(), Scripted()], AutoresetMode.DISABLED)
    env.reset()
    before = float(rms.count)
    env.reset(options={"reset_mask": np.array([True, False])})
    return [rms.count - before]


@case(
    WRAPPERS,
    "How many of two normalised uint8 images lie in the wrapper's space",
    (2,),
    "wrap_observations",
)
def image_space(library):
    envs = [Scripted(space=Box(0, 255, (36, 36, 3), np.uint8)) for _ in range(2)]
    envs[1].observations = 50
    env, _ = library.wrap_observations(envs, library.modes[0])
    result = env.reset()
    space = getattr(env, "single_observation_space", env.observation_space)
    return [sum(obs in space for obs in (result[0] if isinstance(result, tuple) else result))]


@case(
    WRAPPERS,
    "Second output of a nested Dict: a Box that went from 100 to 101, and a Discrete at 2",
    (1, 2),
    "normalize_nested",
    ray=("unbiased", (0.5**0.5, 2)),
)
def nested(library):
    obs = library.normalize_nested()
    return [np.ravel(obs["robot"]["joints"])[0], np.ravel(obs["mode"])[0]]
