"""The operators' public functions."""

from kgen.ops.registry import explain
from kgen.ops.softmax.functions import log_softmax, logsumexp, softmax

__all__ = ["explain", "log_softmax", "logsumexp", "softmax"]
