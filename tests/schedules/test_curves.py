import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vecprep.schedules import Constant, Cosine, Exponential, Linear, Piecewise

RAMPS = [Linear, Cosine, Exponential]
EACH = [
    *(ramp(1.0, 0.1, 10, begin=2) for ramp in RAMPS),
    Piecewise([(0, 1), (9, 2)]),
    Constant(3),
]


def test_a_linear_learning_rate_never_turns_negative():
    assert [Linear(5e-4, 0, 100)(step) for step in (0, 50, 100, 150)] == [5e-4, 2.5e-4, 0, 0]


def test_cosine_is_torchs_annealing():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, eta_min=0.1)
    for step in range(21):
        assert Cosine(0.5, 0.1, 20)(step) == pytest.approx(annealing.get_last_lr()[0])
        optimizer.step()
        annealing.step()


@pytest.mark.parametrize(("start", "end"), [(1, 1e-4), (-2, -50), (1e-300, 1e300)])
def test_exponential_is_geometric(start, end):
    values = [Exponential(start, end, 8, begin=3)(step) for step in range(3, 12)]
    np.testing.assert_allclose(values, np.geomspace(start, end, 9), rtol=1e-12)


@given(
    st.sampled_from(RAMPS),
    st.floats(1e-9, 1e9),
    st.none() | st.floats(1e-9, 1e9),
    st.integers(1, 10**10),
    st.integers(0, 10**6),
    st.floats(0, 1),
)
def test_a_ramp_stays_in_its_range_and_holds_both_ends(ramp, start, end, steps, begin, progress):
    end = start if end is None else end
    schedule = ramp(start, end, steps, begin=begin)
    assert schedule(-1) == schedule(begin) == start
    assert schedule(begin + steps) == schedule(10**12) == end
    assert min(start, end) <= schedule(max(begin + progress * steps, 1)) <= max(start, end)


@given(
    st.dictionaries(st.integers(0, 50), st.floats(-1e3, 1e3), min_size=1, max_size=6),
    st.integers(-5, 55),
)
def test_piecewise_matches_interp_and_a_plain_search(points, step):
    points = sorted(points.items())
    expected = np.interp(step, *zip(*points, strict=True))
    assert Piecewise(points)(step) == pytest.approx(expected, abs=1e-9)
    reached = [points[0][1]] + [value for at, value in points if at <= step]
    assert Piecewise(dict(points), interpolate=False)(step) == reached[-1]


@pytest.mark.parametrize(
    "make",
    [
        *(lambda last, ramp=ramp: ramp(1, 0.1, last) for ramp in RAMPS),
        lambda last: Linear(1, 0.1, 10, begin=last - 10),
        lambda last: Piecewise([(0, 1), (last, 0.1)]),
    ],
)
def test_a_long_schedule_refuses_a_progress_in_place_of_a_step(make):
    assert make(1000)(0.5) > 0.99
    assert min(make(1001)(step) for step in (0, 1, 1.5)) > 0.99
    with pytest.raises(ValueError, match=r"up to 1,001, but got the fraction 0\.5.*for_sb3"):
        make(1001)(0.5)


@pytest.mark.parametrize("total", [30, 3000])
def test_for_sb3_takes_the_progress_that_remains(total):
    jumps = Piecewise([(step, step) for step in range(total + 1)], interpolate=False)
    for schedule in jumps, Cosine(1, 0, total // 2), Constant(2):
        data = pickle.dumps(schedule.for_sb3(total))
        assert b"._" not in data
        by_progress, steps = pickle.loads(data), range(total + 9)  # a last rollout may overshoot
        assert [by_progress(1 - step / total) for step in steps] == [*map(schedule, steps)]
    assert Linear(0, 1, 1).for_sb3(1)(0.75) == 0.25
    assert Linear(1, 0, 2000).for_sb3(2000)(0.9999) == 1
    with pytest.raises(ValueError, match="total_steps must be finite and above 0"):
        jumps.for_sb3(0)


def test_piecewise_keeps_its_own_points():
    points = [[0, 1.0], [10, 2.0]]
    schedule = Piecewise(points)
    points[1][1] = 100.0
    assert schedule(10) == 2.0


@pytest.mark.parametrize("schedule", EACH, ids=repr)
def test_any_single_number_is_a_step_and_a_float_comes_out(schedule):
    for step in (5, 5.0, np.int32(5), np.float32(5), np.array(5), torch.tensor(5)):
        assert type(schedule(step)) is float
        assert schedule(step) == schedule(5)
    for step in (None, "5", [5], np.arange(3), True):
        with pytest.raises(TypeError, match="step must be a number"):
            schedule(step)
    with pytest.raises(ValueError, match="step must be finite"):
        schedule(math.nan)


@pytest.mark.parametrize("schedule", EACH, ids=repr)
def test_schedules_are_immutable_values(schedule):
    assert pickle.loads(pickle.dumps(schedule)) == copy.deepcopy(schedule) == schedule
    assert eval(repr(schedule)) == schedule
    assert len({*EACH, copy.copy(schedule)}) == len(EACH)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(schedule, dataclasses.fields(schedule)[0].name, 0)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Linear(1, 0, 0), ValueError, "steps must be finite and above 0"),
        (lambda: Cosine(1, 0, -5), ValueError, "steps"),
        (lambda: Linear(1, 0, 5, begin=-1), ValueError, "begin"),
        (lambda: Linear(math.nan, 0, 5), ValueError, "start"),
        (lambda: Linear(1, "0", 5), TypeError, "end"),
        (lambda: Exponential(1, 0, 5), ValueError, "Linear and Cosine can reach 0"),
        (lambda: Exponential(-1, 1, 5), ValueError, "both must be above"),
        (lambda: Piecewise([]), ValueError, "at least one"),
        (lambda: Piecewise([1, 2]), TypeError, "pairs"),
        (lambda: Piecewise([(1, 2, 3)]), TypeError, "pairs"),
        (lambda: Piecewise([(5, 1), (5, 2)]), ValueError, "must rise, got 5 and then 5"),
        (lambda: Piecewise([(0, math.inf)]), ValueError, "value"),
        (lambda: Piecewise([(0, 1)], interpolate="no"), TypeError, "interpolate"),
        (lambda: Constant(None), TypeError, "value"),
    ],
)
def test_bad_arguments_fail_in_the_constructor(build, error, message):
    with pytest.raises(error, match=message):
        build()
