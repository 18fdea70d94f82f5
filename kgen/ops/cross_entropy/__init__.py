"""Cross-entropy from logits and class indices, and its backward pass."""

from kgen.ops.cross_entropy.functions import operator_arguments
from kgen.ops.cross_entropy.operators import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD

OPERATORS = [CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD]
PUBLIC_ARGUMENTS = {CROSS_ENTROPY: operator_arguments}
