"""python -m tools.transformers_sweep RESULTS.jsonl [MODEL_TYPE ...]

Each architecture runs in a process of its own, and adds a line to RESULTS. A second run skips those already there.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import resource
import sys
import time
import warnings
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # some configs would download a backbone's

import torch
import transformers

from tools.transformers_sweep import comparison, models, patched

Result = dict[str, Any]


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("model_types", nargs="*", help="run these, even if they have a result")
    parser.add_argument("--again", nargs="+", default=[], metavar="VERDICT", help="also run those with these verdicts")
    parser.add_argument("--baseline", help="a file with another register(), such as an earlier release's, to run too")
    parser.add_argument("--patch", action="store_true", help='check kgen.patch, and not attn_implementation="kgen"')
    parser.add_argument("--seconds", type=float, default=60, help="the time that one architecture may take")
    parser.add_argument("--gigabytes", type=int, default=4, help="the memory that one architecture may take")
    options = parser.parse_intermixed_args()

    prepare_to_fork()
    results = read(options.results)
    settled = {name for name, result in results.items() if result["verdict"] not in options.again}
    for name in options.model_types or [name for name in models.model_types() if name not in settled]:
        start = time.monotonic()
        results[name] = {"model_type": name, **in_a_process(name, options), "seconds": time.monotonic() - start}
        with options.results.open("a") as file:
            print(json.dumps(results[name]), file=file)
        print(name, results[name]["verdict"], file=sys.stderr, flush=True)
    summarise(results)
    return int(any(result["verdict"] == "wrong" for result in results.values()))


def prepare_to_fork() -> None:
    """Imports once what each process would."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for module in (
        "kgen.integrations.patching.model",
        "kgen.integrations.switch",
        "transformers.generation.utils",
        "transformers.models.llama.modeling_llama",
    ):
        importlib.import_module(module)
    gc.freeze()


def read(path: Path) -> dict[str, Result]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["model_type"]: result for result in map(json.loads, lines)}


def in_a_process(name: str, options: argparse.Namespace) -> Result:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(name, options, writer))
    process.start()
    writer.close()
    result, deadline = (
        {"verdict": "unbuilt", "cause": "it ran out of time or memory"},
        time.monotonic() + options.seconds,
    )
    try:
        while reader.poll(max(deadline - time.monotonic(), 0)):
            result = reader.recv()
    except EOFError:
        pass
    process.kill()
    process.join()
    return result


def work(name: str, options: argparse.Namespace, writer: Connection) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (options.gigabytes << 30),) * 2)
    try:
        if not models.classes(name):
            return writer.send({"verdict": "no model"})
        subject = comparison.Subject(name)
    except Exception as error:
        return writer.send({"verdict": "unbuilt", "cause": comparison.described(error)})
    writer.send({"verdict": "wrong", "cause": "eager ran, and then the process hung or died"})
    return writer.send(patched.judge(subject) if options.patch else comparison.judge(subject, options.baseline))


def summarise(results: dict[str, Result]) -> None:
    groups = defaultdict(list)
    for name, result in sorted(results.items()):
        groups[result["verdict"]].append(name)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {len(results)} architectures")
    for verdict in comparison.VERDICTS:
        print(f"{verdict}: {len(groups[verdict])}")
        for name in groups[verdict]:
            if cause := results[name].get("cause"):
                print(f"    {name}: {cause}")
    for heading, field in ("layers not reached", "unreached"), ("right only in the baseline", "lost"):
        names = [name for name, result in sorted(results.items()) if result.get(field)]
        print(f"with {heading}: {len(names)}", *names)
    if patches := [result["parts"] for result in results.values() if "parts" in result]:
        print(patched.table(patches))


if __name__ == "__main__":
    sys.exit(main())
