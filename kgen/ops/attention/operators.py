"""Declares the two operators."""

from kgen.autotune import Operator
from kgen.autotune.compat import GLUON_HAS_RUN
from kgen.ops.attention import checking, problems, references, workloads
from kgen.ops.attention.hopper import HOPPER, HOPPER_BACKWARD
from kgen.ops.attention.plain import ONE_TILE, ONLINE, ONLINE_BACKWARD, SPLIT

# The first variant may run unchecked, as under torch's deterministic flag. Gluon is young, and must have earned that.
ATTENTION = Operator(
    "attention",
    describe=problems.forward,
    variants=[SPLIT, HOPPER, ONE_TILE, ONLINE] if GLUON_HAS_RUN else [SPLIT, ONE_TILE, ONLINE, HOPPER],
    reference=checking.forward_reference,
    workloads=workloads.FORWARD,
    arguments=workloads.forward_arguments,
    sample=checking.forward_corners,
    condition=checking.make_typical,
)
ATTENTION_BACKWARD = Operator(
    "attention.backward",
    describe=problems.backward,
    variants=[HOPPER_BACKWARD, ONLINE_BACKWARD] if GLUON_HAS_RUN else [ONLINE_BACKWARD, HOPPER_BACKWARD],
    reference=references.backward,
    workloads=workloads.BACKWARD,
    arguments=workloads.backward_arguments,
    sample=checking.backward_corners,
    condition=checking.make_typical,
)
