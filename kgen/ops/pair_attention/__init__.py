"""AlphaFold's gated attention with a pair bias, and its backward pass."""

from kgen.ops.pair_attention.functions import operator_arguments
from kgen.ops.pair_attention.operators import PAIR_ATTENTION, PAIR_ATTENTION_BACKWARD

OPERATORS = [PAIR_ATTENTION, PAIR_ATTENTION_BACKWARD]
PUBLIC_ARGUMENTS = {PAIR_ATTENTION: operator_arguments}
