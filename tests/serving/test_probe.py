"""`kgen tune --model` runs the model, and so tunes what it calls."""

import json
import resource
import sys

import pytest
import torch
from click.testing import CliRunner
from helpers import DEVICE, ON_GPU, python

import kgen
from kgen.autotune.operators.operator import declared
from kgen.autotune.tuner import tuning
from kgen.autotune.tuner.contest import load_error
from kgen.autotune.tuner.selection import Selector
from kgen.cache.records import Filter, Trial
from kgen.cli import main
from kgen.cli.jobs import file_jobs
from kgen.serving.model_config import model_workloads
from kgen.serving.probe import process

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 1, "max_position_embeddings": 16, "pad_token_id": 0}
GROUPED = SMALL | {"num_key_value_heads": 1, "head_dim": 16}
ALTERNATING = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
LLAMA = GROUPED | {"model_type": "llama"}
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "vocab_size": 128256,
    "dtype": "bfloat16",
}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "n_positions": 6}
SPECIAL_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)

# The class, its config, the batch size, and whether it is patched and trained.
FAMILIES = {
    "llama": ("LlamaForCausalLM", GROUPED | {"dtype": "bfloat16"}, 1, True),
    "mistral": ("MistralForCausalLM", GROUPED | {"sliding_window": 5}, 1, False),
    "gpt_oss": ("GptOssForCausalLM", GROUPED | ALTERNATING | {"sliding_window": 4, "num_local_experts": 4}, 2, False),
    "bert": ("BertForSequenceClassification", SMALL, 2, True),
    "modernbert": ("ModernBertForMaskedLM", SMALL | ALTERNATING | SPECIAL_TOKENS | {"local_attention": 4}, 2, False),
    "mpnet": ("MPNetModel", SMALL | {"dtype": "float16"}, 2, False),
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0, "is_encoder_decoder": True}, 2, False),
    "vit": ("ViTForImageClassification", SMALL | {"image_size": 8, "patch_size": 4}, 3, True),
}


@pytest.fixture
def here(monkeypatch):
    """Where this process interprets too, it spares each test the seconds that another takes to start."""
    if not ON_GPU:
        from kgen.serving.probe.running import probe

        monkeypatch.setattr(process, "_run_probe", probe)
        monkeypatch.setattr(process, "MOST_PROCESSES", 1)


@pytest.fixture
def warned(monkeypatch):
    monkeypatch.setattr("kgen.cli.jobs.warn", (messages := []).append)
    return messages


@pytest.fixture
def jobs_of(tmp_path):
    def jobs_of(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return file_jobs([], False, workload=None, model=tmp_path, **options)

    return jobs_of


def layouts(jobs, operator="attention"):
    return {job.task().bucket.layout for job in jobs if job.operator.name == operator}


def first_that_loads(task, *rest):
    """Which candidate wins does not matter here, and contests would take minutes."""
    return [Trial(*next(one for one in task.candidates if load_error(one) is None).name, "won", 1.0)]


def use(model, batch, training):
    """As a program would, and with other lengths than the probe's where a bucket has any."""
    if model.main_input_name == "pixel_values":
        batches = [{"pixel_values": torch.randn(batch, 3, 8, 8, device=DEVICE)}]
    else:
        ids = torch.randint(2, 64, (batch, 5 if model.config.is_encoder_decoder else 11), device=DEVICE)
        padded = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        padded["attention_mask"][-1, :2] = 0
        batches = [{"input_ids": ids[:, :3]}, padded]
    if model.can_generate():
        model.generate(**batches[0], max_new_tokens=2, do_sample=True)
        static = {"cache_implementation": "static", "disable_compile": True}
        model.generate(**padded, max_new_tokens=2, **static)
    if model.config.is_encoder_decoder:
        batches = [one | {"decoder_input_ids": ids[:, :2]} for one in batches]
    elif model.can_generate():
        model.generate(ids[:, :3], max_new_tokens=11, max_time=1e-9, **static)  # a long cache, and only one step
        batches.append({"input_ids": ids, "position_ids": torch.arange(11, device=DEVICE)[None] % 4})
    for inputs in batches:
        with torch.no_grad():
            assert model(**inputs)[0].isfinite().all()
        if training:
            labels = inputs["input_ids"] if model.can_generate() else torch.ones(batch, device=DEVICE).long()
            model.train()(**inputs, labels=labels).loss.backward()
            model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tuned_model_runs_in_strict_mode(family, here, jobs_of, monkeypatch, warned):
    name, fields, batch, is_trained = FAMILIES[family]
    kind, dtype = getattr(transformers, name), getattr(torch, fields.get("dtype", "float32"))
    config = fields | {"model_type": family, "architectures": [name]}
    monkeypatch.setattr(tuning, "hold_contest", first_that_loads)
    for operator in list(declared.values()):  # or another family's winners might serve
        monkeypatch.setattr(operator, "_selector", Selector())
    kgen.enable(only=["attention"]), kgen.disable()
    implementations = ["kgen"] * (family != "mpnet") + [None] * (1 + is_trained)
    models = [
        kind._from_config(kind.config_class(**fields), dtype=dtype, attn_implementation=one) for one in implementations
    ]
    if is_trained:
        with monkeypatch.context() as untuned:  # in the interpreter, the comparisons of `patch` run kernels
            untuned.setattr("kgen.runtime.compat.deterministic", lambda: True)
            assert any(row.replaced for row in kgen.patch(models[-1]))
    models = [model.to(DEVICE).eval() for model in models]

    kgen.configure(mode="strict")
    with kgen.enable(force=True), pytest.raises(kgen.NotTunedError):
        use(models[0], batch, is_trained)
    kgen.configure(mode="tune")
    for job in jobs_of(config, batch_sizes=[batch], training=is_trained, patch=is_trained):
        monkeypatch.setattr(job.operator, "_selector", Selector())  # a fused function's is not the declared one
        job.tune()
    assert ["mpnet has its own attention" in one for one in warned] == [True] * (family == "mpnet"), warned
    kgen.configure(mode="strict")
    with kgen.enable(force=True):
        for model in models:
            use(model, batch, is_trained)


def test_the_probe_adds_to_the_derived_jobs_and_tunes_nothing(here, jobs_of, tmp_path, contests):
    jobs = jobs_of(LLAMA, max_length=2, training=True, patch=True)
    derived = model_workloads(tmp_path, max_length=2, training=True)
    assert jobs[: len(derived)] == derived and contests == []
    assert layouts(jobs, "varlen_attention.backward") and layouts(jobs, "rotary")
    assert layouts(jobs, "linear_cross_entropy") == {"gradients", ""}


@pytest.mark.parametrize("family", ["modernbert", "mpnet"])
def test_an_unlisted_encoder_is_no_decoder(here, jobs_of, family):
    jobs = jobs_of(SMALL | SPECIAL_TOKENS | {"model_type": family}, max_length=2)
    assert jobs and not any("causal" in layout for layout in layouts(jobs))


def test_a_length_for_an_unlisted_vision_model_is_warned_of(here, jobs_of, warned):
    jobs = jobs_of(SMALL | {"model_type": "ijepa", "image_size": 8, "patch_size": 4}, max_length=2)
    assert layouts(jobs) == {"head=16"} and "--max-length does not apply" in " ".join(warned)


def test_skipping_large_tensors_changes_no_call(here, jobs_of, monkeypatch):
    """BART's decoder makes a padding mask of floats, and reads it."""
    config = SMALL | {"model_type": "bart", "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    config |= {"is_encoder_decoder": True, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    computed = jobs_of(config, batch_sizes=[2], max_length=2, training=True)
    monkeypatch.setattr("kgen.serving.probe.hollow.SMALL", 0)
    skipped = jobs_of(config, batch_sizes=[2], max_length=2, training=True)
    assert computed and [job.task().bucket for job in skipped] == [job.task().bucket for job in computed]


def test_one_layer_of_each_kind_runs():
    from kgen.serving.probe import building

    config = building.config_of(GROUPED | ALTERNATING | {"model_type": "gemma2"})
    model = building.build(building.class_of(config), config, torch.float32, "eager")
    ran = []
    for number, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(lambda *_, number=number: ran.append(number))
    model(torch.ones(1, 2, dtype=torch.int64))
    assert ran == [0, 2]


@pytest.mark.slow
def test_a_70b_model_takes_little_memory():
    from kgen.serving.probe import building, hollow

    config, before = building.config_of(LLAMA_70B), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with hollow.Hollowing(tokens=8 * 131072):
        model = building.build(building.class_of(config), config, torch.bfloat16, "sdpa")
        ids = torch.ones(8, 131072, dtype=torch.int64)
        output = model(ids, attention_mask=ids.triu(), labels=ids)
        output.loss.backward()
    assert type(output.logits) is torch.Tensor and output.logits.shape == (8, 131072, 128256)
    assert model.lm_head.weight.grad.shape == (128256, 8192)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20  # KiB


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"model_type": "new", "auto_map": {"AutoConfig": "new.Config"}}, "'new', and kgen runs no remote code"),
        ({"hidden_act": "new"}, "it cannot be built: KeyError: 'new'"),
        ({"architectures": ["NewForCausalLM"]}, "has no NewForCausalLM, so kgen runs a LlamaForCausalLM"),
        ({"model_type": "gpt2", "max_position_embeddings": 2}, "at length 3"),
    ],
)
def test_what_cannot_run_is_named_and_the_derived_jobs_stay(here, jobs_of, warned, changes, cause):
    jobs = jobs_of(LLAMA | changes, max_length=4)
    assert cause in " ".join(warned) and any("lengths=int32" in layout for layout in layouts(jobs))


def test_a_config_that_neither_way_understands(here, jobs_of, warned):
    with pytest.raises(ValueError, match="write a workload file"):
        jobs_of({"model_type": "whisper", "is_encoder_decoder": True})
    assert "takes `input_features`" in " ".join(warned)


def test_a_kernel_on_the_hub_is_not_loaded(here, jobs_of, warned):
    jobs = jobs_of(LLAMA | {"attn_implementation": "someone/kernel"}, max_length=2)
    assert layouts(jobs, "varlen_attention") and not warned


def test_a_process_that_fails_is_named(jobs_of, warned, monkeypatch):
    monkeypatch.setitem(process.ENVIRONMENT, "PYTHONHASHSEED", "none")
    assert jobs_of(LLAMA, max_length=1) and "the process that ran this model failed" in " ".join(warned)


def test_without_transformers(jobs_of, warned, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert jobs_of(LLAMA) and not warned
    assert jobs_of(SMALL | {"model_type": "mpnet"}) and "'mpnet', and takes it for a causal decoder" in " ".join(warned)
    result = CliRunner().invoke(main, ["warmup", "--model", str(tmp_path), "--patch"])
    assert result.exit_code == 2 and "--patch needs transformers" in result.output


@pytest.mark.slow
def test_tune_from_the_command_line(store):
    name, fields, _, _ = FAMILIES["vit"]
    config = json.dumps(fields | {"model_type": "vit", "architectures": [name]})
    output = python("-m", "kgen", "tune", "--model", "-", input=config).stdout
    assert "0 already" in output and {record.key.operator for record in store.records(Filter())} == {
        "attention",
        "layer_norm",
    }
