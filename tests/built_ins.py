"""The built-in operators, by short names."""

from kgen.autotune.operators.registry import operator_named

ATTENTION, ATTENTION_BACKWARD = operator_named("attention"), operator_named("attention.backward")
PAIR_ATTENTION, PAIR_ATTENTION_BACKWARD = operator_named("pair_attention"), operator_named("pair_attention.backward")
SOFTMAX, SOFTMAX_BACKWARD = operator_named("softmax"), operator_named("softmax.backward")
LOG_SOFTMAX, LOG_SOFTMAX_BACKWARD = operator_named("log_softmax"), operator_named("log_softmax.backward")
LOGSUMEXP, LOGSUMEXP_BACKWARD = operator_named("logsumexp"), operator_named("logsumexp.backward")
CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD = operator_named("cross_entropy"), operator_named("cross_entropy.backward")
RMS_NORM, RMS_NORM_BACKWARD = operator_named("rms_norm"), operator_named("rms_norm.backward")
QUANTIZE_FLOAT8, SAMPLE = operator_named("quantize_float8"), operator_named("sample")
