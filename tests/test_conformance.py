"""Every registered operator passes every check that `check_operator` derives from its definition."""

import pytest
from helpers import ON_GPU

from kgen.autotune import check_operator
from kgen.autotune.operators.conformance import CHECKS
from kgen.autotune.operators.registry import operators

NEED_A_GPU = "cuda_graph", "memcheck"


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", operators())
def test_conformance(name, check, deterministic):
    if check in NEED_A_GPU and not ON_GPU:
        pytest.skip("needs a GPU")
    check_operator(operators()[name], check)
