"""What a repeated call costs the host on a GPU stays within its budget."""

import pytest

from testing.gpu.host_cost import BUDGETS, launches, python_calls, warmed
from testing.paths import FUSED

pytestmark = pytest.mark.skipif(not FUSED, reason="Triton's interpreter is off beside a GPU")


@pytest.mark.parametrize("name", BUDGETS)
def test_python_calls_and_launches(name):
    budget = BUDGETS[name]
    call = warmed(budget.build)
    assert 0 < len(found := launches(call)) <= budget.launches, found
    assert 0 < len(found := python_calls(call)) <= budget.python_calls, found
