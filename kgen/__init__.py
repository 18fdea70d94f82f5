"""Triton kernels generated per dtype and tuned on your GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgen.integrations.switch import disable, enable, report
    from kgen.modes import NotTunedError, configure
    from kgen.ops.attention.functions import attention
    from kgen.ops.cross_entropy.functions import cross_entropy
    from kgen.ops.pair_attention.block import GateAttention, gate_attention
    from kgen.ops.pair_attention.functions import pair_attention
    from kgen.ops.quantize_float8.functions import quantize_float8
    from kgen.ops.registry import explain
    from kgen.ops.rms_norm.functions import rms_norm
    from kgen.ops.sample.functions import sample
    from kgen.ops.softmax.functions import log_softmax, logsumexp, softmax
    from kgen.serving.warming import warmup

__all__ = [
    "GateAttention",
    "NotTunedError",
    "attention",
    "configure",
    "cross_entropy",
    "disable",
    "enable",
    "explain",
    "gate_attention",
    "log_softmax",
    "logsumexp",
    "pair_attention",
    "quantize_float8",
    "report",
    "rms_norm",
    "sample",
    "softmax",
    "warmup",
]

_MODULES = {
    "GateAttention": "kgen.ops.pair_attention.block",
    "NotTunedError": "kgen.modes",
    "attention": "kgen.ops.attention.functions",
    "configure": "kgen.modes",
    "cross_entropy": "kgen.ops.cross_entropy.functions",
    "disable": "kgen.integrations.switch",
    "enable": "kgen.integrations.switch",
    "explain": "kgen.ops.registry",
    "gate_attention": "kgen.ops.pair_attention.block",
    "log_softmax": "kgen.ops.softmax.functions",
    "logsumexp": "kgen.ops.softmax.functions",
    "pair_attention": "kgen.ops.pair_attention.functions",
    "quantize_float8": "kgen.ops.quantize_float8.functions",
    "report": "kgen.integrations.switch",
    "rms_norm": "kgen.ops.rms_norm.functions",
    "sample": "kgen.ops.sample.functions",
    "softmax": "kgen.ops.softmax.functions",
    "warmup": "kgen.serving.warming",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `kgen cache` and `kgen generate` import neither torch nor Triton.
    if name not in _MODULES:
        raise AttributeError(f"module 'kgen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
