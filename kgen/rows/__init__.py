"""Row reductions: the host's side of the template `kgen/row_reduction.py.jinja`, for kgen's operators and for yours."""

from kgen.rows.corners import sample_rows
from kgen.rows.problem import describe_rows
from kgen.rows.variants import row_variants

__all__ = ["describe_rows", "row_variants", "sample_rows"]
