"""Runs tests/offline, which compiles real kernels, in processes where Triton does not interpret and sees no GPU."""

import ctypes.util

import pytest
from helpers import ROOT, python

pytestmark = pytest.mark.slow
needs_no_driver = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="the real driver is installed")


@pytest.mark.parametrize(
    "selection",
    [
        "test_launches.py",
        pytest.param("test_c_launcher.py", marks=needs_no_driver),
        "test_decorated_binaries.py",
        "test_formulas.py",
        "test_serving.py",
        "test_llm_step_compiles.py",
        "test_linear_cross_entropy_compiles.py",
        "test_pair_attention_compiles.py",
        "test_fusion_compiles.py",
        "test_flex_compiles.py",
        "test_rotary_compiles.py",
        "test_varlen_compiles.py",
        *(f"test_softmax_compiles.py -k {dtype}" for dtype in ("fp16", "bf16", "fp32", "fp64")),
        *(f"test_attention_compiles.py -k {words}" for words in ("every_kernel", "not every_kernel")),
    ],
)
def test_offline(selection):
    name, *options = selection.split(maxsplit=2)
    env = {"KGEN_TEST_OFFLINE": "1", "TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "-1"}
    result = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/offline/{name}", *options, env=env, cwd=ROOT
    )
    assert " passed" in result.stdout
