"""A patched model in the programs that train it: Trainer, peft, DDP and FSDP2."""

import copy

import pytest
import torch
from helpers import DEVICE, ON_GPU, ROOT, python
from small_models import calls, small_batch, small_model, transformers  # noqa: F401

import kgen

pytestmark = pytest.mark.slow


def trained(model, folder, **options):
    """Three steps of two batches each, with unequal numbers of labels."""
    rows = torch.randint(1, 64, (12, 6), generator=torch.Generator().manual_seed(0))
    data = [
        {"input_ids": row, "labels": row.where(torch.arange(6) > place % 4, -100)} for place, row in enumerate(rows)
    ]
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    options |= {"optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "use_cpu": not ON_GPU, "report_to": []}
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **options), train_dataset=data)
    assert trainer.model_accepts_loss_kwargs
    trainer.train()
    assert trainer.predict(data[:2]).predictions.shape == (2, 6, 64)
    return torch.tensor([[one["loss"], one["grad_norm"]] for one in trainer.state.log_history if "loss" in one])


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "bf16": True}], ids=str)
def test_trainer(options, tmp_path):
    pytest.importorskip("accelerate")
    model = small_model("llama", "sdpa", tie_word_embeddings=True, initializer_range=0.1)
    kgen.patch(patched := copy.deepcopy(model))
    wanted, found = (trained(one, tmp_path, **options) for one in (model, patched))
    assert len(found) == 3
    torch.testing.assert_close(found, wanted, rtol=0.02 if options else 1e-3, atol=0)
    ids = small_batch(padded=False)["input_ids"]
    assert patched.train()(ids, labels=ids).logits is None
    kgen.unpatch(patched)
    assert patched(ids, labels=ids).logits is not None


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.filterwarnings("ignore:kgen.patch has to make the logits")
def test_lora(with_head, patch_first):
    peft = pytest.importorskip("peft")
    targets = ["q_proj", "k_proj", "gate_proj", "down_proj"] + ["lm_head"] * with_head
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    models, ids = [base := small_model("qwen3", "sdpa"), copy.deepcopy(base)], small_batch(padded=False)["input_ids"]
    findings = kgen.patch(models[1]) if patch_first else None
    for place, model in enumerate(models):
        torch.manual_seed(0)
        models[place] = peft.get_peft_model(model, copy.deepcopy(config)).train()
    findings = findings or kgen.patch(models[1])
    assert [one.part for one in findings if not one.replaced] == ["head"] * (with_head and not patch_first)
    outputs = [model(input_ids=ids, labels=ids) for model in models]
    wanted, found = (
        torch.autograd.grad(output.loss, [one for one in model.parameters() if one.requires_grad])
        for model, output in zip(models, outputs, strict=True)
    )
    torch.testing.assert_close(found, wanted, rtol=2e-3, atol=1e-4)
    assert (outputs[1].logits is not None) == with_head
    merged = models[1].merge_and_unload()
    torch.testing.assert_close(merged(ids).logits, outputs[0].logits, rtol=1e-3, atol=1e-3)


def test_ddp_and_fsdp(tmp_path):
    ranks = 1 if ON_GPU else 2
    result = python(ROOT / "tests/integrations/distributed_step.py", tmp_path / "store", DEVICE, ranks, timeout=600)
    assert result.stdout.count("agrees") == 4 * ranks
