"""Workload files and model configs become jobs."""

import json
import re

import pytest
import torch
from helpers import ROOT

import kgen
from kgen.autotune import Workload
from kgen.autotune.operators.jobs import Job
from kgen.autotune.operators.registry import operator_named
from kgen.serving import workload_file
from kgen.serving.model_config import model_workloads
from kgen.serving.workload_file import read_workloads

SOFTMAX = '[[workload]]\noperator = "softmax"\nbackward = false\ndtype = "bf16"\n'
ATTENTION = SOFTMAX.replace("softmax", "attention")

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
QWEN = LLAMA | {"model_type": "qwen2", "sliding_window": 64, "num_hidden_layers": 28, "max_window_layers": 21}
GPT2 = {"model_type": "gpt2", "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257, "attn_pdrop": 0.1}
BASE = {"hidden_size": 768, "num_attention_heads": 12}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "work.toml").write_text(text, encoding)
        return read_workloads(path)

    return read


@pytest.fixture
def derive(tmp_path):
    def derive(config, **choices):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return model_workloads(tmp_path, **choices)

    return derive


def buckets(jobs):
    return {job.task().bucket for job in jobs}


def bucket(name, shape, dtype=torch.bfloat16, dim=-1, **options):
    return Job(operator_named(name), Workload(shape, dtype, dim, options=options)).task().bucket


@pytest.mark.parametrize(
    "line",
    ['shape = "8x300"', "shape = [8, 300]", 'shapes = ["(8, 300)", [8, "300"], "8x299", "0x5"]', 'shapes = "8 300"'],
)
def test_shapes_as_typed_without_repeats_or_empty_ones(read, line):
    assert [job.workload for job in read(SOFTMAX + line)] == [Workload((8, 300), torch.bfloat16)]


def test_a_name_brings_its_backward_pass_and_its_usual_dtypes(read):
    jobs = read('[[workload]]\noperator = ["softmax", "logsumexp.backward"]\nshape = "8x300"\ndim = 0')
    assert {job.operator.name for job in jobs} == {"softmax", "softmax.backward", "logsumexp.backward"}
    assert len(jobs) == 9 and {job.workload.dim for job in jobs} == {0}


def test_a_range_reaches_the_bucket_of_every_size_in_it(read):
    jobs = read(SOFTMAX + 'shapes = ["3x1..150", [3, "2000..2100"], "5..100x12x64"]')
    shapes = [(3, n) for n in (*range(1, 151), *range(2000, 2101))] + [(n, 12, 64) for n in range(5, 101)]
    assert buckets(jobs) == {bucket("softmax", shape) for shape in shapes} and len(jobs) == len(buckets(jobs))


@pytest.mark.parametrize("shape", ['"2x4x2xlengthxlengthx64"', '[2, 4, 2, "length", "length", 64]'])
def test_a_named_size_varies_together(read, shape):
    jobs = read(f'sizes.length = "1..150"\n{ATTENTION}shape = {shape}\noptions.mask = "boolean"')
    assert buckets(jobs) == {bucket("attention", (2, 4, 2, n, n, 64), mask="boolean") for n in range(1, 151)}


@pytest.mark.parametrize("window", ['[7, "none"]', '"7,None"'])
def test_none_in_options(read, window):
    (job,) = read(ATTENTION + f'shape = "1x2x8x16"\noptions = {{ window = {window}, softcap = "none" }}')
    assert job.workload.options == {"window": (7, None), "softcap": None}


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "[[workload]]"),
        ("[workload]\nshape = 3", "double brackets"),
        ("[[workloads]]", "no key 'workloads'; choose from workload, sizes"),
        ("[[workload]]\nshape = 8x3", "line 2"),
        ("[[workload]]\nshape = 3", "workload 1: it has no `operator`"),
        (SOFTMAX + "shape = 3\n" + SOFTMAX + "shap = 3", "workload 2: there is no key 'shap'; choose from operator"),
        (SOFTMAX.replace("softmax", "sofmax") + "shape = 3", "no operator 'sofmax'"),
        (SOFTMAX.replace("bf16", "int8") + "shape = 3", "'int8' is not a dtype"),
        (SOFTMAX, "no `shape`"),
        (SOFTMAX + "shapes = [8, 300]", "for one, write `shape`"),
        (SOFTMAX + "shape = [8, -3]", "-3 is not a size"),
        (SOFTMAX + 'shape = "8x1..4,096"', "'8x1..4,096' is ambiguous"),
        (SOFTMAX + 'shape = "8x9..3"', "runs backwards"),
        (SOFTMAX + 'sizes.n = 4\nshape = "8xm"', "a name from `sizes` (n)"),
        (SOFTMAX + 'sizes.n = 4\nshape = "8xn2"', "nothing between"),
        (SOFTMAX + "shape = 3\ndim = 2", "out of range"),
        (SOFTMAX + "shape = 0", "empty"),
        (ATTENTION + 'shape = "1x2x8x16"\noptions.causal = true', "no option 'causal'"),
        (ATTENTION + 'shape = "1x2x8x16"\noptions.kv_lengths = "no"', "True or False"),
        (SOFTMAX + 'shape = "1..9999x1..9999x1..9999x1..9999"', "the limit is 50,000"),
        pytest.param("#" * (2**20 + 1), "1 MiB", id="large"),
        *(
            pytest.param(text, cause, id=name)
            for name, text, cause in [
                ("dots", "a." * 20_000 + "a = 1", "line 1 has a dotted key of more than 8 parts"),
                ("quoted dots", "a = '''\n'''\n[" + '\'#\' . "\\"".' * 9_000 + "a]", "line 3 has a dotted key"),
                ("inline dots", 'a = { b = "#", ' + "a." * 20_000 + "a = 1 }", "dotted key"),
                ("open strings", '"""' + '\\"""' * 100_000 + "\\", "not TOML"),
                ("nesting", "a = " + "[" * 100_000, "nested too deeply"),
                ("names", "[sizes]\n" + "".join(f"n{n} = 1\n" for n in range(300)) + SOFTMAX, "limit of 256"),
                ("digits", SOFTMAX + f'shape = "{"1" * 500_000}"', "1,000 characters"),
                ("rank", SOFTMAX + f"shape = {[1] * 100_000}", "from 1 to 64 sizes"),
                ("ranges", SOFTMAX + f"shapes = {['1..99999999'] * 50_000}", "the limit is 50,000"),
                ("long list", SOFTMAX + f"shape = 'n'\nsizes.n = {['1..99999999'] * 50_000}", "the limit is 50,000"),
                ("softcap", ATTENTION + f'shape = "1x2x8x16"\noptions.softcap = {10**400}', "softcap must be finite"),
            ]
        ),
    ],
)
def test_a_fault_is_named(read, text, cause):
    with pytest.raises(ValueError, match=r"work\.toml: .*" + re.escape(cause)):
        read(text)


def test_dots_in_comments_and_repeated_names_cost_nothing(read):
    lists = f"operator = {['softmax'] * 20_000}\ndtype = {['bf16'] * 20_000}\nbackward = false\nshape = 3"
    assert len(read(f"[[workload]]  # {'a.' * 50}\n{lists}")) == 1


def test_too_many_jobs(read, monkeypatch):
    monkeypatch.setattr(workload_file, "MOST_JOBS", 3)
    with pytest.raises(ValueError, match="limit of 3 jobs"):
        read(SOFTMAX + 'shape = "1..64"')


def test_files_as_windows_saves_them(read):
    assert read((SOFTMAX + "shape = 3").replace("\n", "\r\n"), "utf-8-sig")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read(SOFTMAX, "utf-16")


def test_the_file_in_the_docs_is_read(read):
    assert read(re.search(r"```toml\n(.*?)```", (ROOT / "docs/workloads.md").read_text(), re.DOTALL)[1])


def test_an_8b_model_is_covered_by_few_jobs(derive):
    serving, training = buckets(derive(LLAMA)), buckets(derive(LLAMA, training=True))
    assert serving < training and len(training) < 130
    assert not any("backward" in one.operator for one in serving)
    for n in 1, 77, 4097, 131072:
        assert bucket("attention", (1, 32, 8, n, n, 128), is_causal=True) in serving
        assert bucket("attention", (1, 32, 8, 1, n, 128)) in serving
        assert bucket("attention.backward", (1, 32, 8, n, n, 128), is_causal=True) in training
        assert bucket("cross_entropy.backward", (n, 128256), torch.float32) in training
    assert bucket("softmax", (1, 128256)) in serving


@pytest.mark.parametrize(
    "config, windows",
    [
        (LLAMA | {"sliding_window": None}, {None}),
        (LLAMA | {"model_type": "mistral", "sliding_window": 64}, {(63, 0)}),
        (QWEN | {"use_sliding_window": False}, {None}),
        (QWEN | {"use_sliding_window": True}, {None, (63, 0)}),
        (QWEN | {"use_sliding_window": True, "max_window_layers": 28}, {None}),
        (QWEN | {"layer_types": ["sliding_attention"]}, {(63, 0)}),
        (LLAMA | {"model_type": "gemma2", "sliding_window": 64}, {None, (63, 0)}),
    ],
)
def test_windows(derive, config, windows):
    causal = [job.workload.options for job in derive(config, max_length=2) if "is_causal" in job.workload.options]
    assert {options.get("window") for options in causal} == windows
    assert {options.get("softcap") for options in causal} == {50.0 if config["model_type"] == "gemma2" else None}


def test_a_nested_config_that_leaves_out_its_defaults(derive):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}
    vision = BASE | {"model_type": "siglip_vision_model", "image_size": 896, "patch_size": 14}
    found = buckets(derive({"dtype": "bfloat16", "text_config": text, "vision_config": vision}, max_length=16))
    assert bucket("attention", (1, 8, 4, 9, 9, 256), is_causal=True, window=(1023, 0)) in found
    assert {bucket("attention", (1, 12, 4096, 64)), bucket("softmax", (1, 262208))} < found


def test_gpt2_trains_with_dropout(derive):
    found = buckets(derive(GPT2, batch_sizes=[4], max_length=16, training=True, dtypes=[torch.bfloat16]))
    assert bucket("attention.backward", (4, 12, 9, 64), is_causal=True, dropout_p=0.1) in found
    assert bucket("attention", (4, 12, 12, 1, 9, 64), mask="boolean") in found


def test_bert_has_the_buckets_of_a_padding_mask(derive):
    jobs = derive(BASE | {"model_type": "bert", "max_position_embeddings": 32, "vocab_size": 99}, batch_sizes=[2])
    device = jobs[0].task().device
    x, mask = torch.empty(2, 12, 21, 64, device=device), torch.ones(2, 1, 1, 21, dtype=torch.bool, device=device)
    real = kgen.explain(kgen.attention, x, x, x, mask)
    assert (real.dtype, real.layout, real.sizes) in {(one.dtype, one.layout, one.sizes) for one in buckets(jobs)}
    assert not any("is_causal" in job.workload.options for job in jobs)


def test_a_mask_per_key_can_be_tuned(read):
    (job,) = read(ATTENTION + 'shape = "2x1x5x16"\noptions = { mask = "boolean", mask_per_key = true }')
    job.tune()
    assert job.is_tuned()


def test_vit_has_one_length(derive):
    (job,) = derive(BASE | {"model_type": "vit", "image_size": 224, "patch_size": 16})
    assert job.workload == Workload((1, 12, 12, 197, 197, 64), torch.float32)


@pytest.mark.parametrize(
    "config, cause",
    [
        ([], "one JSON object"),
        ({}, "no `num_attention_heads` or `n_head`"),
        (LLAMA | {"hidden_size": None}, "no `hidden_size`"),
        (LLAMA | {"vocab_size": "many"}, "`vocab_size` must be a whole number"),
        (LLAMA | {"max_position_embeddings": None}, "no `max_position_embeddings`"),
        (LLAMA | {"torch_dtype": "int8"}, "`torch_dtype`: 'int8' is not a dtype"),
        (LLAMA | {"kv_lora_rank": 512}, "write a workload file"),
        (LLAMA | {"head_dim": 1024}, "head sizes up to 512"),
        (LLAMA | {"vocab_size": 10**400}, "`vocab_size` is larger than"),
        (LLAMA | {"attention_dropout": 10**400}, "`attention_dropout` must be finite"),
    ],
)
def test_an_unusable_config_is_explained(derive, config, cause):
    with pytest.raises(ValueError, match=r"config\.json: .*" + re.escape(cause)):
        derive(config)


@pytest.mark.parametrize(
    "own, usual",
    [
        ({"model_type": "distilbert", "dim": 768, "n_heads": 12, "hidden_dim": 3072}, "bert"),
        ({"model_type": "xlm", "emb_dim": 768, "n_heads": 12, "causal": False}, "bert"),
        ({"model_type": "flaubert", "emb_dim": 768, "n_heads": 12, "causal": True}, "llama"),
        ({"model_type": "xglm", "d_model": 768, "attention_heads": 12}, "llama"),
        ({"model_type": "jetmoe", "hidden_size": 384, "num_attention_heads": 12, "kv_channels": 64}, "llama"),
    ],
)
def test_a_type_with_its_own_names(derive, own, usual):
    rest = {"max_position_embeddings": 8, "vocab_size": 99}
    assert derive(own | rest) == derive(BASE | rest | {"model_type": usual})


def test_a_config_with_many_labels(derive, tmp_path):
    labels = [f"label number {n}, or its synonym" for n in range(21_843)]
    maps = {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    (job,) = derive(BASE | maps | {"model_type": "vit", "image_size": 224, "patch_size": 16})
    assert job.workload.shape == (1, 12, 12, 197, 197, 64) and (tmp_path / "config.json").stat().st_size > 2**20


def test_a_length_for_a_vision_model_is_warned_of(derive, caplog):
    derive(BASE | {"model_type": "vit", "image_size": 224, "patch_size": 16}, max_length=8)
    assert "--max-length does not apply" in caplog.text
