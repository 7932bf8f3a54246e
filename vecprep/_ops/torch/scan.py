"""A linear recurrence over time, in log(time) operations where a loop would take one a step."""

import torch
from torch import Tensor


def linear_scan(terms: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
    """Give `sums[t] = terms[t] + carry[t] * sums[t - 1]`, and the share of `sums[-1]` in each."""
    reach = 1
    while reach < len(terms):
        terms = torch.cat([terms[:reach], terms[reach:] + carry[reach:] * terms[:-reach]])
        carry = torch.cat([carry[:reach], carry[reach:] * carry[:-reach]])
        reach *= 2
    return terms, carry
