"""Makes the files beside it, with release 1's code and no GPU. They stand for what users have saved, so keep them.

From the repository's root:

    git worktree add ../release-1 e0572b4
    TRITON_INTERPRET=1 PYTHONPATH=../release-1 python tests/data/release_1/make.py
"""

import json
import os
from pathlib import Path
from unittest import mock

import torch

import kgen
from kgen.autotune import Buffer, Workload, hints
from kgen.autotune.ahead import Job, StoredCall
from kgen.autotune.selection import Selector
from kgen.autotune.serial import to_json
from kgen.cache.export import read_export, write_export
from kgen.cache.records import Filter
from kgen.cache.store import Store
from kgen.ops.registry import operators

HERE = Path(__file__).parent
MOST_SMALL_ELEMENTS = 4096
# For the variants that win neither a small workload nor a shipped record. Each takes the first that it supports.
ROW_SHAPES = [((2, 16400), -1), ((2, 150, 24), 1), ((1, 2100, 24), 1), ((1, 70000), -1)]
SHAPES = {"pair_attention": [((2, 1, 21, 8), -1)]}


def tune_small_workloads():
    for operator in operators().values():
        for workload in operator.workloads:
            job = Job(operator, workload)
            if workload.dtype == torch.bfloat16 and job.largest_tensor().numel() <= MOST_SMALL_ELEMENTS:
                job.tune()


def import_shipped_records(store):
    """One for each operator and variant, and one for each config of the Gluon kernels."""
    chosen = {}
    for record, trials in read_export(hints.SHIPPED):
        kind = record.key.operator, record.variant, record.variant == "hopper" and record.config
        chosen.setdefault(kind, (record, trials))
    store.merge(chosen.values())


def jobs_for(operator):
    for shape, dim in SHAPES.get(operator.name, ROW_SHAPES):
        if dim == -1 or not operator.name.startswith("rms_norm"):
            yield Job(operator, Workload(shape, torch.float16, dim))
        elif operator.name == "rms_norm":  # it takes no dim, so its rows cross memory only in a transposed tensor
            x = Buffer((shape[-1], shape[dim]), torch.float16, strides=(1, shape[-1]))
            yield Job(operator, StoredCall(to_json((x, x.shape[-1:], None, 1e-5, None, False)), ""))


def tune_other_variants(store):
    """No input reaches logsumexp's shared variants, or float8's non_inner_split."""
    won = {(record.key.operator, record.variant) for record in store.records(Filter())}
    for name, operator in operators().items():
        for variant in [variant for variant in operator.variants if (name, variant.name) not in won]:
            with mock.patch.multiple(operator, variants=[variant], _selector=Selector()):
                if job := next((job for job in jobs_for(operator) if variant.supports(job.task().problem)), None):
                    job.tune()
                else:
                    print(f"no record of {name} {variant.name}")


def save_database():
    (path := HERE / "records.db").unlink(missing_ok=True)
    os.environ["KGEN_CACHE"], store = str(path), Store(path)
    tune_small_workloads()
    import_shipped_records(store)
    tune_other_variants(store)
    with kgen.enable("softmax"):
        torch.softmax(torch.randn(4, 24), -1)
    kgen.configure(mode="frozen")
    query = torch.randn(1, 2, 12, 8)
    kgen.attention(query, query, query, window=(3, 1), softcap=5.0)
    write_export(HERE / "export.jsonl", store.with_trials(Filter()))


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = kgen.GateAttention(16, 2, 8).requires_grad_(False)
        for parameter in self.block.parameters():
            parameter.normal_(std=0.3)

    def forward(self, x, weight, target, q, kv, lengths, pair, bias, mask):
        return {
            "softmax": kgen.softmax(x, scale=0.5, mask=x > -1),
            "log_softmax": kgen.log_softmax(x, 0),
            "logsumexp": kgen.logsumexp(x, 1),
            "cross_entropy": kgen.cross_entropy(x, target, weight.abs(), ignore_index=3),
            "rms_norm": kgen.rms_norm(x, 16, weight, 1e-5, residual=x.flip(0)),
            "quantize_float8": kgen.quantize_float8(x, dim=1),
            # With one token to draw from, the seed does not matter.
            "sample": (kgen.sample(x, 0.0), kgen.sample(x, 0.7, top_k=1, top_p=0.9)),
            "attention": kgen.attention(
                q, kv, kv, is_causal=True, enable_gqa=True, softcap=4.0, kv_lengths=lengths, return_lse=True
            ),
            "pair_attention": kgen.pair_attention(pair, pair, pair, bias, mask, gate=pair),
            "gate_attention": self.block(x.view(1, 1, 6, 16)),
        }


def save_program():
    inputs = (
        *(torch.randn(6, 16), torch.randn(16), torch.arange(6)),
        *(torch.randn(2, 4, 5, 8), torch.randn(2, 2, 7, 8), torch.tensor([7, 3])),
        *(torch.randn(1, 2, 2, 5, 8), torch.randn(1, 1, 2, 5, 5), torch.rand(1, 2, 1, 1, 5) < 0.8),
    )
    model = Everything()
    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds absolute paths
    torch.export.save(program, HERE / "program.pt2")
    torch.save({"inputs": inputs, "outputs": model(*inputs)}, HERE / "program_results.pt")


def save_interface():
    def lines(rows):
        return ",\n".join(map(json.dumps, rows))

    buckets = [
        [[one.shape, str(one.dtype).removeprefix("torch."), one.dim, one.options], Job(operator, one).task().bucket]
        for operator in operators().values()
        for one in operator.workloads
    ]
    schemas = [str(getattr(torch.ops.kgen, name.replace(".", "_")).default._schema) for name in operators()]
    text = f'{{"schemas": [\n{lines(schemas)}\n], "workloads_and_buckets": [\n{lines(buckets)}\n]}}\n'
    (HERE / "interface.json").write_text(text)


if __name__ == "__main__":
    for name in kgen.__all__:
        getattr(kgen, name)  # importing a function registers its ops
    torch.manual_seed(0)
    save_interface()
    save_database()
    torch.use_deterministic_algorithms(True)  # so that these calls neither tune nor log a miss
    save_program()
