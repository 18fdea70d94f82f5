"""The four attentions of an Evoformer block, forward and backward, on kgen and on plain torch.

Run it with `python examples/evoformer.py`. The sizes are those of AlphaFold 2's fine-tuning.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

import kgen

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MSA_CHANNELS, PAIR_CHANNELS, HEAD_SIZE = 256, 128, 32


def plain(block: kgen.GateAttention, x: Tensor, nonbatched_bias: Tensor | None, attn_mask: Tensor) -> Tensor:
    q, k, v = torch.einsum("bnqc,thdc->tbnhqd", x, block.qkv_weight)
    scores = q * HEAD_SIZE**-0.5 @ k.mT
    if nonbatched_bias is not None:
        scores = scores + nonbatched_bias
    attended = (scores.masked_fill(~attn_mask, -1e9).softmax(-1) @ v).transpose(2, 3)
    gate = torch.einsum("bnqc,chd->bnqhd", x, block.gate_linear_weight) + block.gate_linear_bias
    return torch.einsum("bnqhd,hdc->bnqc", attended * gate.sigmoid(), block.out_linear_weight) + block.out_linear_bias


class Attention(nn.Module):
    """Along the rows of x, or along its columns. The bias comes from the pair representation."""

    def __init__(self, channels: int, heads: int, *, biased: bool, by_columns: bool) -> None:
        super().__init__()
        self.block, self.by_columns = kgen.GateAttention(channels, heads, HEAD_SIZE), by_columns
        self.to_bias = nn.Linear(PAIR_CHANNELS, heads, bias=False) if biased else None
        for weight in self.block.gate_linear_weight, self.block.out_linear_weight:  # they start at zero
            nn.init.normal_(weight, std=channels**-0.5)

    def forward(self, x: Tensor, mask: Tensor, pair: Tensor, on_kgen: bool) -> Tensor:
        def turned(tensor: Tensor) -> Tensor:
            return tensor.transpose(1, 2) if self.by_columns else tensor

        bias = None if self.to_bias is None else turned(self.to_bias(pair)).permute(0, 3, 1, 2)[:, None]
        attend = self.block if on_kgen else partial(plain, self.block)
        return turned(attend(turned(x), nonbatched_bias=bias, attn_mask=turned(mask)[:, :, None, None]))


def measure(attend: Callable[[], Tensor], dout: Tensor) -> tuple[Tensor, float, float]:
    """The result, and a training step's milliseconds and peak MiB. The first step tunes, and is not counted."""
    out, timings = attend().detach(), []
    attend().backward(dout)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for _ in range(9):
        torch.get_device_module(DEVICE).synchronize()
        start = time.perf_counter()
        attend().backward(dout)
        torch.get_device_module(DEVICE).synchronize()
        timings.append(time.perf_counter() - start)
    return out.cpu().float(), median(timings) * 1e3, torch.cuda.max_memory_allocated() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=512)
    parser.add_argument("--residues", type=int, default=384)
    sizes = parser.parse_args()
    randn = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    msa = randn(1, sizes.sequences, sizes.residues, MSA_CHANNELS)
    pair = randn(1, sizes.residues, sizes.residues, PAIR_CHANNELS)
    attentions = {
        "row": (msa, Attention(MSA_CHANNELS, 8, biased=True, by_columns=False)),
        "column": (msa, Attention(MSA_CHANNELS, 8, biased=False, by_columns=True)),
        "starting node": (pair, Attention(PAIR_CHANNELS, 4, biased=True, by_columns=False)),
        "ending node": (pair, Attention(PAIR_CHANNELS, 4, biased=True, by_columns=True)),
    }
    print(f"{'attention':14}{'kgen ms':>9}{'torch ms':>10}{'kgen MiB':>10}{'torch MiB':>11}{'difference':>12}")
    for name, (x, attention) in attentions.items():
        mask, dout = torch.rand(x.shape[:-1], device=DEVICE) > 0.1, torch.randn_like(x)
        attend = partial(attention.to(DEVICE, torch.bfloat16), x, mask, pair)
        ours, our_time, our_peak = measure(partial(attend, on_kgen=True), dout)
        theirs, their_time, their_peak = measure(partial(attend, on_kgen=False), dout)
        difference = (ours - theirs).norm() / theirs.norm()
        print(f"{name:14}{our_time:9.2f}{their_time:10.2f}{our_peak:10.0f}{their_peak:11.0f}{difference:12.4f}")


if __name__ == "__main__":
    main()
