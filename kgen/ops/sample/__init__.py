"""Sampling tokens with temperature, top-k and top-p."""

from kgen.ops.sample.functions import operator_arguments
from kgen.ops.sample.operators import SAMPLE

OPERATORS = [SAMPLE]
PUBLIC_ARGUMENTS = {SAMPLE: operator_arguments}
