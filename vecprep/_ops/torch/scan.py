"""A linear recurrence over time, in log(time) operations where a loop would take one a step."""

import torch
from torch import Tensor


def linear_scan(terms: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
    """Return `sums[t] = terms[t] + carry[t] * sums[t - 1]`, and the cumulative product of `carry`.

    A carry of 0 cuts the sum, so not even NaN passes it.
    """
    reach = 1
    while reach < len(terms):
        earlier = terms[:-reach].where(carry[reach:] != 0, 0)
        terms = torch.cat([terms[:reach], terms[reach:] + carry[reach:] * earlier])
        carry = torch.cat([carry[:reach], carry[reach:] * carry[:-reach]])
        reach *= 2
    return terms, carry
