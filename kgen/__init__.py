"""Triton kernels generated per dtype and tuned on your GPU."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kgen.autotune.operators.registry import explain as explain
    from kgen.fusion.fused import fuse as fuse
    from kgen.integrations.patching.model import patch as patch
    from kgen.integrations.patching.model import unpatch as unpatch
    from kgen.integrations.switch import disable as disable
    from kgen.integrations.switch import enable as enable
    from kgen.integrations.switch import report as report
    from kgen.modes import NotTunedError as NotTunedError
    from kgen.modes import configure as configure
    from kgen.ops.attention.op import attention as attention
    from kgen.ops.cross_entropy.op import cross_entropy as cross_entropy
    from kgen.ops.flex_attention.op import flex_attention as flex_attention
    from kgen.ops.layer_norm.op import layer_norm as layer_norm
    from kgen.ops.linear_cross_entropy.op import linear_cross_entropy as linear_cross_entropy
    from kgen.ops.pair_attention.block import GateAttention as GateAttention
    from kgen.ops.pair_attention.block import gate_attention as gate_attention
    from kgen.ops.pair_attention.op import pair_attention as pair_attention
    from kgen.ops.quantize_float8.op import quantize_float8 as quantize_float8
    from kgen.ops.rms_norm.op import rms_norm as rms_norm
    from kgen.ops.sample.op import sample as sample
    from kgen.ops.softmax.op import log_softmax as log_softmax
    from kgen.ops.softmax.op import logsumexp as logsumexp
    from kgen.ops.softmax.op import softmax as softmax
    from kgen.ops.varlen_attention.op import varlen_attention as varlen_attention
    from kgen.ops.write_cache.op import write_cache as write_cache
    from kgen.serving.warming import warmup as warmup

_MODULES = {
    "GateAttention": "kgen.ops.pair_attention.block",
    "NotTunedError": "kgen.modes",
    "attention": "kgen.ops.attention.op",
    "configure": "kgen.modes",
    "cross_entropy": "kgen.ops.cross_entropy.op",
    "disable": "kgen.integrations.switch",
    "enable": "kgen.integrations.switch",
    "explain": "kgen.autotune.operators.registry",
    "flex_attention": "kgen.ops.flex_attention.op",
    "fuse": "kgen.fusion.fused",
    "gate_attention": "kgen.ops.pair_attention.block",
    "layer_norm": "kgen.ops.layer_norm.op",
    "linear_cross_entropy": "kgen.ops.linear_cross_entropy.op",
    "log_softmax": "kgen.ops.softmax.op",
    "logsumexp": "kgen.ops.softmax.op",
    "pair_attention": "kgen.ops.pair_attention.op",
    "patch": "kgen.integrations.patching.model",
    "quantize_float8": "kgen.ops.quantize_float8.op",
    "report": "kgen.integrations.switch",
    "rms_norm": "kgen.ops.rms_norm.op",
    "sample": "kgen.ops.sample.op",
    "softmax": "kgen.ops.softmax.op",
    "unpatch": "kgen.integrations.patching.model",
    "varlen_attention": "kgen.ops.varlen_attention.op",
    "warmup": "kgen.serving.warming",
    "write_cache": "kgen.ops.write_cache.op",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    # Lazy, so that `kgen cache` and `kgen generate` import neither torch nor Triton.
    if name == "flash_attn":
        return importlib.import_module("kgen.flash_attn")
    if name not in _MODULES:
        raise AttributeError(f"module 'kgen' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
