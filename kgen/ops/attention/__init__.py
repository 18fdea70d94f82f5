"""Scaled dot-product attention, and its backward pass."""

from kgen.ops.attention.functions import explained_arguments
from kgen.ops.attention.operators import ATTENTION, ATTENTION_BACKWARD

OPERATORS = [ATTENTION, ATTENTION_BACKWARD]
PUBLIC_ARGUMENTS = {ATTENTION: explained_arguments}
