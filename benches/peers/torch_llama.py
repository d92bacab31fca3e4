"""Times a fresh Llama in eager PyTorch, with fused attention, norms and AdamW.

It computes in bf16 under autocast and keeps f32 weights and moments, as `train.precision = "bf16"`
does. Usage: torch_llama.py SIZES_AS_JSON cuda|cpu
It prints one JSON object a step, and then its peak memory on the GPU.
"""

import json
import sys
import time
from typing import Any

import torch
from torch.nn import functional

# PyTorch is not installed where the types are checked.
Tensor = Any
Sizes = dict[str, int]


def make_weights(sizes: Sizes, device: str) -> list[dict[str, Tensor]]:
    """Those of each layer, and last the tied embedding and the final norm."""
    hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
    keys = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
    layer |= {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}

    def make(matrices: dict[str, tuple[int, int]], norms: list[str]) -> dict[str, Tensor]:
        weights = {name: 0.02 * torch.randn(it, device=device) for name, it in matrices.items()}
        weights |= {name: torch.ones(hidden, device=device) for name in norms}
        return {name: it.requires_grad_() for name, it in weights.items()}

    layers = [make(layer, ["norm_1", "norm_2"]) for _ in range(sizes["num_hidden_layers"])]
    return [*layers, make({"table": (sizes["vocab_size"], hidden)}, ["norm"])]


def loss_of(weights: list[dict[str, Tensor]], tokens: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    *layers, ends = weights
    linear, width = functional.linear, cos.shape[-1]

    def norm(rows: Tensor, weight: Tensor) -> Tensor:
        # Autocast would run it in f32, and keep copies of that size.
        with torch.autocast(rows.device.type, enabled=False):
            return functional.rms_norm(rows, weight.shape, weight.to(rows.dtype), 1e-6)

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    stream = functional.embedding(tokens[:, :-1], ends["table"]).bfloat16()
    for it in layers:
        rows = norm(stream, it["norm_1"])
        q, k, v = (
            linear(rows, it[name]).unflatten(-1, (-1, width)).transpose(1, 2) for name in "qkv"
        )
        heads = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        stream = stream + linear(heads.transpose(1, 2).flatten(2), it["o"])
        rows = norm(stream, it["norm_2"])
        stream = stream + linear(
            functional.silu(linear(rows, it["gate"])) * linear(rows, it["up"]), it["down"]
        )
    logits = linear(norm(stream, ends["norm"]), ends["table"])
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    sizes, device = json.loads(sys.argv[1]), sys.argv[2]
    weights = make_weights(sizes, device)
    parameters = [it for group in weights for it in group.values()]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)
    width = sizes["hidden_size"] // sizes["num_attention_heads"]
    frequencies = 10000 ** -(torch.arange(0, width, 2, device=device) / width)
    angles = torch.outer(torch.arange(sizes["seq_len"], device=device), frequencies).repeat(1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    for _ in range(sizes["steps"]):
        start = time.perf_counter()
        tokens = torch.randint(
            sizes["vocab_size"], (sizes["rows"], sizes["seq_len"] + 1), device=device
        )
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(weights, tokens, cos, sin)
        loss.backward()
        # As in rankwise, the host waits once a step, for the norm, and the update runs behind it.
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        rate = tokens.numel() / (time.perf_counter() - start)
        print(json.dumps({"tokens_per_s": rate, "grad_norm": norm}), flush=True)
    peaks = {
        "allocated": torch.cuda.max_memory_allocated,
        "reserved": torch.cuda.max_memory_reserved,
    }
    print(json.dumps({name: peak() if device == "cuda" else 0 for name, peak in peaks.items()}))


if __name__ == "__main__":
    main()
