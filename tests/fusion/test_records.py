"""A fused function has all that an operator has: records, modes, explain, warmup and the command line."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, needs_gpu, python, randn

import kgen
from kgen.cache.records import Filter
from kgen.cache.stale import stale
from kgen.fusion.ir.graph import parsed

MODULE = """
import torch, kgen
from kgen.autotune import Workload

@kgen.fuse(workloads=[Workload((4, 40), torch.float32)])
def scaled(x, temperature=2.0):
    return (x / temperature).softmax(-1)

class Shift(torch.nn.Module):
    by = 3.0

    @kgen.fuse
    def forward(self, x):
        return x + self.by

if __name__ == "__main__":
    kgen.warmup()
    x = torch.randn(3, 48, device="{device}", requires_grad=True)
    y = scaled(x, 0.7)
    y.backward(torch.ones_like(y))
    with torch.no_grad():
        print(scaled(x).sum().round().item(), Shift()(x * 0)[0, 0].item())
"""


def test_a_call_is_tuned_once_and_explained(contests, store):
    fused, x = kgen.fuse(lambda x, scale: (x * scale).softmax(-1), name="explained"), randn(4, 40)
    assert kgen.explain(fused, x, 1.0).status == "untuned"
    fused(x, 1.0), fused(randn(3, 48), 0.3)
    assert [bucket.operator for bucket in contests] == ["fuse.explained"]
    (record,) = store.records(Filter())
    explanation = kgen.explain(fused, x, 2.0)
    assert (explanation.status, explanation.record_id, explanation.variant) == ("tuned", record.id, "one_tile")
    assert record.tuned_on == "1.0, fp32[4, 40]"


def test_editing_the_function_makes_its_record_stale(store):
    def before(x):
        return x.exp()

    def after(x):
        return x.exp() + 1

    kgen.fuse(before, name="edited")(x := randn(4, 40))
    edited = kgen.fuse(after, name="edited")
    assert "differs in source" in kgen.explain(edited, x).reason
    kgen.configure(mode="strict")
    with pytest.raises(kgen.NotTunedError, match=r"fuse\.edited"):
        edited(x)
    kgen.configure(mode="tune")
    torch.testing.assert_close(edited(x), after(x))
    records = [replace(record, tuned_at=f"202{record.id}-01-01T00:00:00+00:00") for record in store.records(Filter())]
    assert [record.id for record in stale(records)] == [1] and len(records) == 2


def test_a_flags_two_graphs_keep_a_record_each(store):
    fused = kgen.fuse(lambda x, squares: x * x if squares else x.exp(), name="flagged")
    fused(randn(40), True), fused(randn(40), False)
    assert len({record.key.layout for record in store.records(Filter())}) == 2


@pytest.mark.slow
def test_tuning_ahead_and_from_misses_serves_a_strict_program(tmp_path):
    (path := tmp_path / "layers.py").write_text(MODULE.format(device=DEVICE))
    assert "3 tuned" in python("-m", "kgen", "tune", "scaled", "--import", path).stdout
    assert "fuse.Shift_forward" in python(path, env={"KGEN_MODE": "strict"}, check=False).stderr
    assert "1 tuned" in python("-m", "kgen", "tune", "--misses").stdout  # the miss holds the graph
    assert python(path, env={"KGEN_MODE": "strict"}).stdout == "3.0 3.0\n"
    results = json.loads(python("-m", "kgen", "bench", "fuse.scaled", "--import", path, "--json").stdout)
    assert [(case["operator"], case["workload"]) for case in results["cases"]] == [
        (operator, "scaled fp32 4x40") for operator in ("fuse", "fuse.backward")
    ]
    assert all(case["peers"]["torch"] > 0 for case in results["cases"])


@pytest.mark.slow
def test_the_benchmarks_table_has_functions_with_different_peers():
    arguments = "bench", "layer_norm.backward", "swiglu.backward", "--import", "kgen.bench.functions", "--shape", "4x32"
    table = python("-m", "kgen", *arguments).stdout
    assert "layer_norm bf16 4x32" in table and "swiglu bf16 4x32" in table


@pytest.mark.parametrize(
    "old, new",
    [('"x"', '"x):\\n import os"'), ('"exp"', '"system"'), ('"float32"', '"os"'), ('"format":1', '"format":2')],
)
def test_a_stored_graph_is_only_data(old, new):
    fused = kgen.fuse(lambda x: x.exp() + 1)
    text = fused._kgen_fused.traces.holding(fused.__wrapped__, [randn(4)], {})[0].graph.text
    assert parsed(text).text == text and old in text
    with pytest.raises(ValueError, match="graph cannot be read"):
        parsed(text.replace(old, new))


def step(function, x, w):
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    return (y := function(x, w)).detach(), *torch.autograd.grad(y.square().sum(), (x, w))


def weighted(x, w):
    return (x * w * x.shape[-1] ** -0.5).log_softmax(-1)


@needs_gpu
def test_cuda_graphs_with_a_backward_pass():
    fused, x, w, graph = kgen.fuse(weighted), randn(300, 512), randn(512), torch.cuda.CUDAGraph()
    step(fused, x, w)
    with torch.cuda.graph(graph):
        found = step(fused, x, w)
    x.normal_(), w.normal_()
    graph.replay()
    torch.testing.assert_close(found, step(weighted, x, w), rtol=1e-4, atol=1e-3)


@needs_gpu
@pytest.mark.usefixtures("deterministic")
def test_inductor_and_new_lengths():
    fused = kgen.fuse(weighted)
    compiled = torch.compile(lambda x, w: fused(x + 1, w) * 2, fullgraph=True)
    for rows in range(70, 100, 7):
        x, w = randn(rows, 512), randn(512)
        wanted = step(lambda x, w: weighted(x + 1, w) * 2, x, w)
        torch.testing.assert_close(step(compiled, x, w), wanted, rtol=1e-4, atol=1e-3)
        torch.testing.assert_close(step(lambda x, w: fused(x + 1, w) * 2, x, w), wanted, rtol=1e-4, atol=1e-3)


@needs_gpu
@pytest.mark.usefixtures("deterministic")
def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**16 + 3, 2**15, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 3
    doubled = kgen.fuse(lambda x: x * 2)(x)
    assert doubled[-1, -2:].tolist() == [2, 6] and doubled.min() == 2
    assert kgen.fuse(lambda x: x.float().sum(-1))(doubled)[-2:].tolist() == [2**16, 2**16 + 4]
