"""The variants in Gluon, for Hopper GPUs. They are the dense kernels, with a work list and other descriptors."""

from functools import partial
from typing import Any

from kgen.autotune import Variant
from kgen.ops.attention import hopper as dense
from kgen.ops.attention.configs import Space
from kgen.ops.attention.descriptors import CONSUMER_ROWS, PagedView, RaggedView, View
from kgen.ops.attention.plain import attention_kernel
from kgen.ops.kernels import Arguments
from kgen.ops.varlen_attention import plain
from kgen.ops.varlen_attention.problems import BatchProblem
from kgen.ops.varlen_attention.work_lists import listed
from kgen.primitives.attention.listing import ALL, LONG, SHORT, list_work


def _views(problem: BatchProblem, *names: str) -> Arguments:
    views = {}
    for name in names:
        buffer, strides = problem.tensors[name]
        *pages, rows, heads, columns = buffer.shape
        views[name] = (PagedView if pages else RaggedView)(buffer, (*(pages or [1]), heads, rows, columns), strides)
    return views


def _of_queries(problem: BatchProblem, list_work: Any, which: Any, chosen: Arguments) -> Any:
    return listed(problem, list_work, chosen["CONSUMERS"] * CONSUMER_ROWS, which=which)


def _kernels(problem: BatchProblem) -> list[Any]:
    space = Space.of(problem)
    return [
        dense.tuned("hopper", space),
        *plain.split_kernels(space, is_decoding=True, is_float8=False, most_configs=1),
    ]


def _launch(problem: BatchProblem, kernel: Any, list_work: Any, decode: Any, merge: Any) -> None:
    """A batch on a paged cache mostly has sequences that decode too. They would leave a block nearly empty."""
    is_paged = problem.shape.pages is not None
    arguments = _views(problem, "q", "k", "v", "out") | problem.arguments("lse", "lse_rest")
    kernel[dense.grid("hopper")](
        **arguments | {"sizes": partial(_of_queries, problem, list_work, LONG if is_paged else ALL)}
    )
    if is_paged:
        plain.launch_split(problem, list_work, decode, merge, which=SHORT)


def _supports(problem: BatchProblem) -> bool:
    is_scaled = problem.rules.k_scale is not None or problem.rules.v_scale is not None
    return dense.suits_gluon(problem) and not is_scaled


def _backward_kernels(problem: BatchProblem) -> list[Any]:
    space = Space.of(problem)
    terms = attention_kernel("attention_backward", "terms", space.dtype)
    return [list_work, terms, dense.tuned("dq_hopper", space), dense.tuned(dense.dkv_name(space), space)]


def _launch_backward(problem: BatchProblem, list_work: Any, find_terms: Any, dq: Any, dkv: Any) -> None:
    terms, name = plain.launch_terms(problem, list_work, find_terms), dense.dkv_name(Space.of(problem))
    inputs = _views(problem, "q", "k", "v", "dout") | {"rules": problem.rules}
    of_queries = partial(_of_queries, problem, list_work, ALL)
    dq[dense.grid("dq_hopper")](**inputs, **_views(problem, "dq"), terms=terms, sizes=of_queries)
    of_keys = listed(problem, list_work, dense.KERNELS[name].block_keys, of_keys=True)
    dkv[dense.grid(name)](**inputs, **_views(problem, "dk", "dv"), terms=View.of(terms), sizes=of_keys)


HOPPER = Variant("hopper", _kernels, _launch, supports=_supports)
HOPPER_BACKWARD = Variant("hopper", _backward_kernels, _launch_backward, supports=_supports)
