from typing import NamedTuple
import torch
from triton import Config
from kgen.ops.softmax.problems import RowProblem


class Space(NamedTuple):
    template: str
    dtype: torch.dtype
    inner: bool
    crosswise: bool
    vectorised: bool
    n: int
    rows: int
    run: int

    @classmethod
    def of(cls, problem: RowProblem) -> "Space":
        rows = problem.rows
        sizes = map(problem.bucket, ("n", "rows", "run"))
        return cls(problem.template, problem.dtype, rows.inner, rows.crosswise, rows.vectorised, *sizes)

def one_tile(s): return [Config({"ROWS": 1 if s.inner else 16, "TILE": s.n}, num_warps=8)] if s.n<=8192 else []
def online(s): return [Config({"ROWS": 1 if s.inner else 32, "TILE": 8192 if s.inner else 256, "STAGES": st}, num_warps=4) for st in (1,3)]
def split(s): return [Config({"ROWS": 1 if s.inner else 32, "TILE": 8192 if s.inner else 256, "PARTS": 4}, num_warps=4)]
def shared(s): return [Config({"ROWS": 1 if s.inner else 32, "TILE": 8192 if s.inner else 256, "LANES": 128 if s.inner else 32, "RELOAD": r}, num_warps=4) for r in (False, True)] if s.template!="logsumexp" and s.dtype!=torch.float64 else []
