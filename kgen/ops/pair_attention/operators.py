"""Declares the two operators."""

from kgen.autotune import Operator
from kgen.autotune.compat import GLUON_HAS_RUN
from kgen.ops.pair_attention import checking, plain, problems, references, workloads
from kgen.ops.pair_attention.hopper import HOPPER

PAIR_ATTENTION = Operator(
    "pair_attention",
    describe=problems.forward,
    variants=[HOPPER, *plain.FORWARD] if GLUON_HAS_RUN else [*plain.FORWARD, HOPPER],
    reference=checking.forward_reference,
    workloads=workloads.FORWARD,
    arguments=workloads.forward_arguments,
    sample=checking.forward_corners,
    verify=checking.rest_fault,
    condition=checking.make_typical,
)
PAIR_ATTENTION_BACKWARD = Operator(
    "pair_attention.backward",
    describe=problems.backward,
    variants=plain.BACKWARD,
    reference=references.backward,
    workloads=workloads.BACKWARD,
    arguments=workloads.backward_arguments,
    sample=checking.backward_corners,
    condition=checking.make_typical,
)
