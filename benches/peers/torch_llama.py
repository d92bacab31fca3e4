"""Times a fresh Llama in eager PyTorch, with fused attention, norms and AdamW.

It computes in bf16 under autocast and keeps f32 weights and moments, as `train.precision = "bf16"`
does. With `offload`, FSDP2 keeps all of those in pinned memory, and updates them on the CPU.
Usage: torch_llama.py SIZES_AS_JSON cuda|cpu [offload]
It prints one JSON object a step, and then its peak memory on the GPU.
"""

import json
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn import functional

# PyTorch is not installed where the types are checked.
Tensor = Any
Sizes = dict[str, int]


def matrix(rows: int, columns: int) -> Tensor:
    return torch.nn.Parameter(0.02 * torch.randn(rows, columns))


def norm(rows: Tensor, weight: Tensor) -> Tensor:
    # Autocast would run it in f32, and keep copies of that size.
    with torch.autocast(rows.device.type, enabled=False):
        return functional.rms_norm(rows, weight.shape, weight.to(rows.dtype), 1e-6)


class Layer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
        keys = hidden // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
        self.q, self.k, self.v, self.o = (matrix(it, hidden) for it in [hidden, keys, keys, hidden])
        self.gate, self.up = matrix(inner, hidden), matrix(inner, hidden)
        self.down = matrix(hidden, inner)
        self.norm_1, self.norm_2 = (torch.nn.Parameter(torch.ones(hidden)) for _ in range(2))

    def forward(self, stream: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        linear, rows = functional.linear, norm(stream, self.norm_1)
        q, k, v = (
            linear(rows, it).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
            for it in [self.q, self.k, self.v]
        )
        heads = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        stream = stream + linear(heads.transpose(1, 2).flatten(2), self.o)
        rows = norm(stream, self.norm_2)
        gated = functional.silu(linear(rows, self.gate)) * linear(rows, self.up)
        return stream + linear(gated, self.down)


class Llama(torch.nn.Module):  # type: ignore[misc]
    """Its embedding is tied to its output layer, and it gives the loss."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer(sizes) for _ in range(sizes["num_hidden_layers"]))
        self.table = matrix(sizes["vocab_size"], sizes["hidden_size"])
        self.norm = torch.nn.Parameter(torch.ones(sizes["hidden_size"]))

    def forward(self, tokens: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        stream = functional.embedding(tokens[:, :-1], self.table).bfloat16()
        for layer in self.layers:
            stream = layer(stream, cos, sin)
        logits = functional.linear(norm(stream, self.norm), self.table)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def offload(model: Llama, device: str) -> None:
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    policies = {
        "mesh": init_device_mesh(device, (1,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda"),
    }
    for module in [*model.layers, model]:
        fully_shard(module, **policies)


def main() -> None:
    sizes, device = json.loads(sys.argv[1]), sys.argv[2]
    with torch.device(device):
        model = Llama(sizes)
    if sys.argv[3:] == ["offload"]:
        offload(model, device)
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    parameters = list(model.parameters())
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
            loss = model(tokens, cos, sin)
        loss.backward()
        # As in rankwise, the host waits once a step, for the norm, and the update runs behind it.
        grad_norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        rate = tokens.numel() / (time.perf_counter() - start)
        print(json.dumps({"tokens_per_s": rate, "grad_norm": grad_norm}), flush=True)
    peaks = {
        "allocated": torch.cuda.max_memory_allocated,
        "reserved": torch.cuda.max_memory_reserved,
    }
    print(json.dumps({name: peak() if device == "cuda" else 0 for name, peak in peaks.items()}))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
