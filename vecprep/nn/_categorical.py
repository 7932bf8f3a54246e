"""A categorical policy as functions of its logits.

Actions lie along the last axis. A logit of -inf rules its action out, and gives no NaN in any
result or gradient while each row keeps one action. Half precision is computed, and comes back, as
float32. Nothing reads a value back from the device.
"""

import torch
from torch import Tensor


def sample_actions(logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw an action from each row, with probability softmax(logits).

    Args:
        logits: Shape [..., action].
        generator: The source of randomness, on the logits' device; torch's own by default.

    Returns:
        int64 actions of shape [...].

    Raises:
        RuntimeError: From torch, if a row holds NaN or rules out every action.

    Examples:
        >>> sample_actions(torch.tensor([[-torch.inf, 0.0], [0.0, -torch.inf]]))
        tensor([1, 0])
    """
    probabilities = _checked("logits", logits).detach().softmax(-1)
    rows = probabilities.reshape(-1, logits.shape[-1])
    return torch.multinomial(rows, 1, generator=generator).reshape(logits.shape[:-1])


def log_prob(logits: Tensor, actions: Tensor) -> Tensor:
    """Return the log-probability of each row's action.

    Args:
        logits: Shape [..., action].
        actions: Integers of shape [...].

    Examples:
        >>> log_prob(torch.zeros(1, 4), torch.tensor([2])).exp()
        tensor([0.2500])
    """
    logits = _checked("logits", logits)
    if not isinstance(actions, Tensor):
        raise TypeError(f"actions must be a tensor, got {type(actions).__name__}")
    if actions.is_floating_point() or actions.is_complex():
        raise TypeError(f"actions must be integers, got dtype {actions.dtype}")
    if actions.shape != logits.shape[:-1]:
        raise ValueError(
            f"actions must have shape {tuple(logits.shape[:-1])}, one for each row of logits, "
            f"got {tuple(actions.shape)}"
        )
    return logits.log_softmax(-1).gather(-1, actions.long().unsqueeze(-1)).squeeze(-1)


def entropy(logits: Tensor) -> Tensor:
    """Return each row's entropy in nats: -sum(p log p), where 0 log 0 is 0.

    Args:
        logits: Shape [..., action].

    Examples:
        >>> entropy(torch.tensor([0.0, 0.0, -torch.inf]))
        tensor(0.6931)
    """
    log_p = _checked("logits", logits).log_softmax(-1)
    return -(log_p.exp() * _zero_where_ruled_out(log_p)).sum(-1)


def kl(logits_p: Tensor, logits_q: Tensor) -> Tensor:
    """Return each row's KL(p || q) in nats: sum(p (log p - log q)).

    It is inf where q rules out an action that p allows. Such a row passes no gradient.

    Args:
        logits_p: Shape [..., action].
        logits_q: The same shape.

    Examples:
        >>> kl(torch.tensor([0.0, -torch.inf]), torch.tensor([0.0, 0.0]))
        tensor(0.6931)
    """
    log_p = _checked("logits_p", logits_p).log_softmax(-1)
    log_q = _checked("logits_q", logits_q).log_softmax(-1)
    if log_p.shape != log_q.shape:
        raise ValueError(
            f"logits_p and logits_q must have one shape, got {tuple(log_p.shape)} and "
            f"{tuple(log_q.shape)}"
        )
    log_ratio = _zero_where_ruled_out(log_p) - _zero_where_ruled_out(log_q)
    unbounded = (log_q.isneginf() & log_p.isfinite()).any(-1)
    return (log_p.exp() * log_ratio).sum(-1).masked_fill(unbounded, torch.inf)


def _zero_where_ruled_out(log_p: Tensor) -> Tensor:
    """Replace -inf before any product: masking a product afterwards leaves NaN in its gradient."""
    return log_p.masked_fill(log_p.isneginf(), 0)


def _checked(name: str, logits: Tensor) -> Tensor:
    if not isinstance(logits, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(logits).__name__}")
    if not logits.is_floating_point():
        raise TypeError(f"{name} must be floating point, got dtype {logits.dtype}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"{name} must have a last axis of at least one action, got shape {tuple(logits.shape)}"
        )
    return logits if logits.dtype == torch.float64 else logits.float()
