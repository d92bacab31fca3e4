"""Ordinary PyTorch programs, for torchrun. Usage: programs.py BACKEND FOLDER"""

import json
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 5))


def values(model: nn.Module) -> list[float]:
    whole = [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]
    return torch.cat([it.detach().flatten() for it in whole]).tolist()


def train(model: nn.Module, steps: int = 4) -> nn.Module:
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        model(torch.randn(3, 7)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def sharded() -> nn.Module:
    model, mesh = network(), init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def ddp(folder: str) -> list[float]:
    return values(train(DistributedDataParallel(network(), find_unused_parameters=True)))


def power_sgd(folder: str) -> list[float]:
    model = DistributedDataParallel(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return values(train(model))


def fsdp2(folder: str) -> list[float]:
    return values(train(sharded()))


def dtensor(folder: str) -> list[float]:
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    left, right = (distribute_tensor(torch.randn(5, 5), mesh, [Shard(it)]) for it in (1, 0))
    product = (left @ right).redistribute(placements=[Shard(0)]).redistribute(placements=[Shard(1)])
    return product.full_tensor().flatten().tolist()


def compiled(folder: str) -> list[float]:
    def total(tensor: Tensor) -> Tensor:
        dist.all_reduce(squares := tensor * tensor)
        return squares + 1

    torch.compiler.reset()
    backend = os.environ.get("COMPILE_BACKEND", "aot_eager")
    model = train(torch.compile(DistributedDataParallel(network()), backend=backend))
    traced = torch.compile(total, backend=backend, fullgraph=True)
    return values(model) + traced(torch.arange(3.0) + dist.get_rank()).tolist()


def checkpoint(folder: str) -> list[float]:
    dcp.save(train(sharded()).state_dict(), checkpoint_id=folder)
    whole = network()
    dcp.load(whole.state_dict(), checkpoint_id=folder)
    return values(whole)


def trainer(folder: str) -> list[float]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    rows = [{"input_ids": it, "labels": it} for it in torch.randint(0, 16, (32, 6))]
    settings = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, max_steps=2, learning_rate=0.01, **settings)
    run = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    run.train()
    assert isinstance(run.model_wrapped, DistributedDataParallel)
    return [*values(model), run.evaluate()["eval_loss"]]


backend, folder = sys.argv[1:]
dist.init_process_group(backend)
programs = [ddp, power_sgd, fsdp2, dtensor, compiled, checkpoint, trainer]
results = {program.__name__: program(f"{folder}/{program.__name__}") for program in programs}
assert dist.get_backend() == backend
if dist.get_rank() == 0:
    with open(f"{folder}/results.json", "w") as file:
        json.dump(results, file)
dist.destroy_process_group()
