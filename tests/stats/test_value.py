import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tests.stats.test_running import weighted_moments
from vecprep import ValueNormalizer


def test_decayed_statistics_over_many_axes_with_no_clip(path):
    targets = np.random.default_rng(0).normal(50, 9, (3, 6, 4, 2))  # update, time, env, agent
    values = ValueNormalizer(2, decay=0.5)
    for batch in targets:
        values.update(path.put(batch))
    _, mean, var = weighted_moments(targets.reshape(-1, 2), np.repeat([0.25, 0.5, 1], 24))
    far = np.array([[1e4, -1e4]])
    normalized = values.normalize(path.put(far))
    assert_allclose(path.get(normalized), (far - mean) / np.sqrt(var), rtol=1e-6)
    assert_allclose(path.get(values.denormalize(normalized)), far, rtol=1e-6)


def test_the_variance_has_a_floor_and_masks_count(path):
    values = ValueNormalizer()
    values.update(path.put([3.0, 3.0, 99.0]), path.put([True, True, False]))
    assert_allclose(path.get(values.normalize(path.put([4.0]))), [10])


def test_gradients_pass_and_statistics_hold_none():
    values, x = ValueNormalizer(), torch.tensor([0.0, 4.0], requires_grad=True)
    values.update(x)
    (values.normalize(x).sum() + values.denormalize(x).sum()).backward()
    assert x.grad.tolist() == [2.5, 2.5]
    assert values.stats.mean == 2


def test_state_needs_the_same_floor():
    trained, loaded = ValueNormalizer(), ValueNormalizer()
    trained.update([1.0, 5.0])
    loaded.load_state_dict(trained.state_dict())
    assert loaded.stats.var == 4
    with pytest.raises(ValueError, match="min_var"):
        ValueNormalizer(min_var=1).load_state_dict(trained.state_dict())
