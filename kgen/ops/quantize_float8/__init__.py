"""Dynamic scaling to float8."""

from kgen.ops.quantize_float8.functions import operator_arguments
from kgen.ops.quantize_float8.operators import QUANTIZE_FLOAT8

OPERATORS = [QUANTIZE_FLOAT8]
PUBLIC_ARGUMENTS = {QUANTIZE_FLOAT8: operator_arguments}
