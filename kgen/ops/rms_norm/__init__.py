"""RMSNorm with an optional residual, and its backward pass."""

from kgen.ops.rms_norm.functions import operator_arguments
from kgen.ops.rms_norm.operators import RMS_NORM, RMS_NORM_BACKWARD

OPERATORS = [RMS_NORM, RMS_NORM_BACKWARD]
PUBLIC_ARGUMENTS = {RMS_NORM: operator_arguments}
