"""python distributed_step.py FILE DEVICE RANKS: trains a patched model under DDP and FSDP2, beside a plain one."""

import copy
import sys

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import kgen

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def sharded(model, mesh, head=False):
    for module in *model.model.layers, *[model.lm_head] * head, model:
        fully_shard(module, mesh=mesh)
    return model


def patched(model):
    assert all(one.replaced for one in kgen.patch(model))
    return model


def steps(model, ids):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        (output := model(ids, labels=ids)).loss.backward()
        optimizer.step()
    weights = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in model.parameters()]
    return output.logits, weights


def main(rank, file, device, ranks):
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{file}", rank=rank, world_size=ranks)
    torch.use_deterministic_algorithms(True, warn_only=True)  # so that nothing is tuned
    torch.manual_seed(0)
    mesh, ids = init_device_mesh(device, (ranks,)), torch.randint(64, (ranks, 7), device=device)
    setups = {
        "DDP": lambda model: torch.nn.parallel.DistributedDataParallel(patched(model)),
        "FSDP2 after patch": lambda model: sharded(patched(model), mesh),
        "FSDP2 before patch": lambda model: patched(sharded(model, mesh)),
        "FSDP2 with the head apart": lambda model: sharded(patched(model), mesh, head=True),
    }
    for name, setup in setups.items():
        config = transformers.Qwen3Config(**SMALL, tie_word_embeddings="apart" not in name)
        plain = transformers.Qwen3ForCausalLM(config).to(device)
        logits, weights = steps(model := setup(copy.deepcopy(plain)), ids[rank, None])
        torch.testing.assert_close(weights, steps(plain, ids)[1], rtol=1e-3, atol=1e-3)
        assert (logits is not None) == ("apart" in name)
        kgen.unpatch(model)
        assert steps(model, ids[rank, None])[0] is not None
        print(name, "agrees", flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1], sys.argv[2], int(sys.argv[3])), int(sys.argv[3]))
