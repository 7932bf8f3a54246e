import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from vecprep.nn import entropy, kl, log_prob, sample_actions

INF = math.inf


def all_three(p, q, actions):
    return torch.stack([log_prob(p, actions), entropy(p), kl(p, q)])


@given(hnp.array_shapes(max_dims=3, max_side=5), st.integers(0, 1000))
def test_they_match_torch_distributions(shape, seed):
    p, q = torch.from_numpy(np.random.default_rng(seed).normal(0, 3, (2, *shape)))
    actions, reference = sample_actions(p), Categorical(logits=p)
    divergence = kl_divergence(reference, Categorical(logits=q))
    expected = torch.stack([reference.log_prob(actions), reference.entropy(), divergence])
    assert_close(all_three(p, q, actions), expected)


@pytest.mark.parametrize("ruled_out", [-INF, -1e9, torch.finfo(torch.float32).min])
def test_ruled_out_actions_are_as_if_absent_in_values_and_gradients(ruled_out):
    allowed = torch.randn(2, 6, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    padded = torch.cat([allowed.detach(), torch.full((2, 6, 2), ruled_out)], -1).requires_grad_()
    actions = torch.arange(6) % 3
    expected, got = all_three(*allowed, actions), all_three(*padded, actions)
    (expected.sum() + got.sum()).backward()
    assert_close(got, expected)
    assert_close(padded.grad, torch.cat([allowed.grad, torch.zeros(2, 6, 2)], -1))


def test_kl_is_infinite_only_where_q_rules_out_what_p_allows():
    p = torch.tensor([[0.0, 0.0], [0.0, -INF]], requires_grad=True)
    q = torch.tensor([[0.0, -INF], [0.0, 0.0]], requires_grad=True)
    divergence = kl(p, q)
    assert_close(divergence, torch.tensor([INF, math.log(2)]))
    divergence.sum().backward()
    assert_close(q.grad, torch.tensor([[0.0, 0.0], [-0.5, 0.5]]))
    assert_close(p.grad, torch.zeros(2, 2))


def test_nan_is_not_hidden():
    broken, fine = torch.tensor([math.nan, 0.0]), torch.tensor([-INF, 0.0])
    assert all_three(broken, fine, torch.tensor(1)).isnan().all()
    assert kl(fine, broken).isnan()
    with pytest.raises(RuntimeError):
        sample_actions(broken)


def test_draws_follow_the_probabilities_and_the_generator():
    probabilities = torch.tensor([0.1, 0.0, 0.6, 0.3])
    logits = (probabilities.log() + 50).expand(200, 200, 4)
    first, second = (sample_actions(logits, torch.Generator().manual_seed(0)) for _ in range(2))
    assert torch.equal(first, second)
    shares = first.flatten().bincount() / first.numel()
    assert_close(shares, probabilities, atol=0.01, rtol=0)
    assert shares[1] == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    assert_close(entropy(torch.zeros(15, dtype=dtype)), torch.tensor(math.log(15)))


@pytest.mark.parametrize("logits", [torch.zeros(0, 3), torch.zeros(4, 3, device="meta")])
def test_empty_batches_and_meta_tensors(logits):
    assert all_three(logits, logits, sample_actions(logits)).shape == (3, len(logits))


def test_they_trace_as_one_graph():
    arguments = torch.randn(4, 3), torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    compiled = torch.compile(all_three, fullgraph=True, backend="eager")
    assert_close(compiled(*arguments), all_three(*arguments))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: entropy(np.zeros(3)), TypeError, "tensor, got ndarray"),
        (lambda: entropy(torch.zeros(3, dtype=torch.long)), TypeError, "floating point"),
        (lambda: sample_actions(torch.zeros(2, 0)), ValueError, "at least one action"),
        (lambda: log_prob(torch.zeros(2, 3), [0, 1]), TypeError, "tensor"),
        (lambda: log_prob(torch.zeros(2, 3), torch.zeros(2)), TypeError, "integers"),
        (lambda: log_prob(torch.zeros(2, 3), torch.tensor([0])), ValueError, r"\(2,\).*\(1,\)"),
        (lambda: kl(torch.zeros(2, 3), torch.zeros(3)), ValueError, "one shape"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
