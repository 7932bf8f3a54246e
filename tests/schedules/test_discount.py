import copy
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vecprep.schedules import AdaptiveDiscount, gamma_to_horizon, horizon_to_gamma


@pytest.mark.parametrize("horizon", [100, np.float32(100), torch.tensor(100.0)])
def test_one_update(horizon):
    discount = AdaptiveDiscount(0.99, momentum=0.98, horizon_multiplier=3)
    assert discount.update(horizon) == pytest.approx(0.98 * 0.99 + 0.02 * (1 - 1 / 300), abs=1e-15)
    assert discount.gamma == pytest.approx(0.9901333333333)


@pytest.mark.parametrize("horizon", [None, 0, math.nan, np.float32("nan"), torch.tensor(math.nan)])
def test_gamma_stays_when_no_episode_ended(horizon):
    assert AdaptiveDiscount(0.9).update(horizon) == 0.9


@pytest.mark.parametrize(("horizon", "target"), [(0.01, 0.5), (1e-320, 0.5), (1e9, 0.95)])
def test_the_target_is_bounded_before_it_is_blended(horizon, target):
    discount = AdaptiveDiscount(0.9, momentum=0.75, bounds=(0.5, 0.95))
    assert discount.update(horizon) == pytest.approx(0.75 * 0.9 + 0.25 * target)


@given(st.floats(0, 1), st.floats(0, 1), st.lists(st.floats(0, 1e308), max_size=20))
def test_gamma_never_leaves_its_bounds(momentum, high, horizons):
    bounds = (high / 2, high)
    discount = AdaptiveDiscount(high, momentum=momentum, horizon_multiplier=3, bounds=bounds)
    assert all(bounds[0] <= discount.update(horizon) <= high for horizon in horizons)


@given(st.floats(0, 0.99))
def test_the_horizon_is_the_sum_of_the_weights(gamma):
    horizon = (gamma ** np.arange(5000)).sum()
    assert gamma_to_horizon(gamma) == pytest.approx(horizon)
    assert horizon_to_gamma(horizon) == pytest.approx(gamma, abs=1e-12)


def test_the_ends_of_the_conversions():
    assert gamma_to_horizon(1) == math.inf
    assert horizon_to_gamma(math.inf) == 1
    assert horizon_to_gamma(0.5) == 0


def test_a_restored_discount_carries_on(tmp_path):
    discount, loaded = AdaptiveDiscount(), AdaptiveDiscount()
    discount.update(20)
    torch.save(discount.state_dict(), tmp_path / "state.pt")
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    twins = [loaded, copy.deepcopy(discount), pickle.loads(pickle.dumps(discount))]
    assert {twin.update(50) for twin in twins} == {discount.update(50)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.update(-1), ValueError, "horizon"),
        (lambda d: d.update(math.inf), ValueError, "horizon"),
        (lambda d: d.update([10, 20]), TypeError, "horizon"),
        (lambda d: setattr(d, "gamma", 0.99), ValueError, "within bounds"),
        (lambda d: d.load_state_dict(AdaptiveDiscount().state_dict()), ValueError, "saved gamma"),
        (lambda d: d.load_state_dict({**d.state_dict(), "gamma": "x"}), ValueError, "damaged"),
        (lambda _: AdaptiveDiscount(1.0), ValueError, "within bounds"),
        (lambda _: AdaptiveDiscount(momentum=1.5), ValueError, "momentum"),
        (lambda _: AdaptiveDiscount(horizon_multiplier=0), ValueError, "horizon_multiplier"),
        (lambda _: AdaptiveDiscount(bounds=(0.999, 0.9)), ValueError, "bounds"),
        (lambda _: AdaptiveDiscount(bounds=0.9), TypeError, "pair"),
        (lambda _: horizon_to_gamma(0), ValueError, "horizon"),
        (lambda _: gamma_to_horizon(1.01), ValueError, "gamma"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, message):
    discount = AdaptiveDiscount(0.9, bounds=(0.5, 0.95))
    with pytest.raises(error, match=message):
        call(discount)
    assert discount.gamma == 0.9


@pytest.mark.parametrize(
    ("name", "value"), [("momentum", 0.5), ("horizon_multiplier", 2), ("bounds", (0, 1))]
)
def test_a_setting_is_fixed(name, value):
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(AdaptiveDiscount(), name, value)
