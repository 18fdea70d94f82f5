"""What all of kgen's own operators declare."""

from types import MappingProxyType
from typing import Any

from kgen.autotune import Definition

Named = dict[str, Any]
"""Tensors by the names of arguments or outputs."""


class BuiltIn(Definition):
    namespace = "kgen"
    nvidia_only = True
    bucket_names_strides = True
    replays_backward = True
    # Triton 3.10 no longer fuses a multiplication with an addition unless asked.
    compile_options = MappingProxyType({"enable_fp_fusion": True})
