"""Times an f32 AdamW fine-tune under PyTorch's DDP or FSDP2, with one thread a rank.
The back end is $BACKEND, or else Gloo. `lora` is DDP on PEFT's adapters, of rank 16 on all
linear layers.

Usage: torchrun --nproc-per-node RANKS torch_train.py ddp|fsdp|lora MODEL STEPS ROWS_A_RANK SEQ_LEN
Rank 0 prints one JSON object a step, as `rankwise train --json` does.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM


def main() -> None:
    steps, rows, seq_len = map(int, sys.argv[3:])
    torch.set_num_threads(1)
    dist.init_process_group(os.environ.get("BACKEND", "gloo"))
    # Bound as `rankwise run` binds its ranks.
    cpus = sorted(os.sched_getaffinity(0))
    share = len(cpus) // dist.get_world_size()
    if share:
        os.sched_setaffinity(0, cpus[dist.get_rank() * share :][:share])

    model = AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype=torch.float32).train()
    if sys.argv[1] == "lora":
        import peft  # At the top, it would add to the other peers' memory.

        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    if sys.argv[1] != "fsdp":
        parallel = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        parallel = fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(parallel.parameters(), lr=1e-4, fused=True)
    for _ in range(steps):
        tokens = torch.randint(model.config.vocab_size, (rows, seq_len))
        start = time.perf_counter()
        parallel(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rate = tokens.numel() * dist.get_world_size() / (time.perf_counter() - start)
        if dist.get_rank() == 0:
            print(json.dumps({"tokens_per_s": rate}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
