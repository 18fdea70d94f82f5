"""softmax, log_softmax and logsumexp, with their backward passes."""

from kgen.ops.softmax.operators import OPERATORS

__all__ = ["OPERATORS"]
