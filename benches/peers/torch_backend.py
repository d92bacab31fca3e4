"""The torch.distributed back end beside Gloo and DeepSpeed's shared memory."""

import os

from collectives import SIZES, timed
from harness import HERE, ROOT, Command, Ratio, alternate, in_python, over, print_row
from training import COLUMNS, MODEL, RANKS, ROWS, SEQ_LEN, STEPS, trainer

# The least speed over each peer, by size.
TARGETS: dict[str, list[float | None]] = {
    "gloo": [20, 20, 20, 3, 3, 3],
    "deepspeed": [0.6, None, 1, 1, 1.8, 1.8],
}


def torchrun() -> Command:
    programs = in_python("torch", "transformers", "deepspeed", "ninja", str(ROOT / "python"))
    variables = [f"PATH={programs}{os.pathsep}{os.environ['PATH']}", "GLOO_SOCKET_IFNAME=lo"]
    return ["env", *variables, "torchrun", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]


def all_reduce(rounds: int) -> list[Ratio]:
    program: Command = [*torchrun(), HERE / "torch_allreduce.py"]
    contenders = {name: timed([*program, name], SIZES) for name in ["rankwise", *TARGETS]}
    results, ratios = alternate("dist.all_reduce", list(SIZES), contenders, rounds), []
    for peer, targets in TARGETS.items():
        speeds = over(results, [peer], "rankwise")
        print_row(f"speed over {peer}", speeds)
        for size, speed, least in zip(SIZES, speeds, targets, strict=True):
            ratios.append(Ratio(f"dist.all_reduce of {size}: speed over {peer}", speed, least))
    return ratios


def fsdp2(rounds: int) -> list[Ratio]:
    sizes = map(str, [STEPS, ROWS, SEQ_LEN])
    program: Command = [*torchrun(), HERE / "torch_train.py", "fsdp", MODEL, *sizes]
    contenders = {name: trainer(program, BACKEND=name) for name in ["rankwise", "gloo"]}
    speed = over(alternate("FSDP2", COLUMNS, contenders, rounds), ["rankwise"], "gloo")[0]
    return [Ratio("FSDP2 on rankwise: tokens/s over Gloo", speed, 1.1)]
