"""Runs the probe in a process of its own, which sees no GPU. So it finds the same calls on every machine."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any

# With the interpreter on, CPU tensors take the path that CUDA tensors take without it.
ENVIRONMENT = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
MOST_PROCESSES = 8


@dataclass(frozen=True)
class Request:
    config: Mapping[str, Any]
    dtype: str
    batch: int
    max_length: int | None
    training: bool
    patch: bool


@dataclass
class Findings:
    calls: list[tuple[str, str, str]] = field(default_factory=list)
    """An operator's name, its arguments as JSON, and their summary."""
    warnings: list[str] = field(default_factory=list)
    has_run: bool = False
    is_decoder: bool = False
    is_vision: bool = False


def run_probes(requests: Sequence[Request]) -> Findings:
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_PROCESSES)) as pool:
        each = list(pool.map(_run_probe, requests))
    return Findings(
        [call for calls in zip_longest(*(one.calls for one in each)) for call in calls if call],  # the commonest first
        list(dict.fromkeys(warning for one in each for warning in one.warnings)),
        any(one.has_run for one in each),
        any(one.is_decoder for one in each),
        any(one.is_vision for one in each),
    )


def _run_probe(request: Request) -> Findings:
    # -P, since the current folder may be the model's, with its remote code.
    command = [sys.executable, "-P", "-m", "kgen.serving.probe"]
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(command, input=json.dumps(asdict(request)), env=environment, text=True, capture_output=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] if done.returncode > 0 else signal.strsignal(-done.returncode)
        return Findings(warnings=[f"the process that ran this model failed: {cause}"])
    return Findings(**json.loads(done.stdout.splitlines()[-1]))
