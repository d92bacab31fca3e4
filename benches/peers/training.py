"""Training beside PyTorch and DeepSpeed."""

import json
import os
import random
import subprocess
import sys
import tempfile
from statistics import median

from harness import (
    HERE,
    MANIFEST,
    PEERS,
    RANKWISE,
    ROOT,
    Command,
    Contender,
    Ratio,
    alternate,
    figures,
    in_python,
    launch,
    over,
    print_row,
)

MODEL, STEPS, WARM_UP_STEPS, RANKS, ROWS, SEQ_LEN = "HuggingFaceTB/SmolLM2-135M", 5, 2, 2, 2, 256
LAUNCH = launch(RANKS)
ONE_CORE = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
COLUMNS = ["tokens/s", "peak MiB"]


def trainer(command: Command, warm_up: int = WARM_UP_STEPS, /, **more: str) -> Contender:
    """Gives the tokens a second, and the peak resident MiB of the job's largest process."""

    def contend() -> list[float]:
        with tempfile.TemporaryFile("w+") as output:
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | more
            job = subprocess.Popen(command, env=variables, stdout=output, stderr=output)
            _, status, usage = os.wait4(job.pid, 0)
            output.seek(0)
            lines = output.readlines()
        if status != 0:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{''.join(lines)}")
        rates = [json.loads(line).get("tokens_per_s") for line in lines if line.startswith("{")]
        timed = [rate for rate in rates if rate is not None][warm_up:STEPS]
        return [median(timed), usage.ru_maxrss / 1024]

    return contend


def train_ours(*changes: str, launcher: Command = LAUNCH) -> Contender:
    return trainer(our_command(*changes, launcher=launcher))


def our_command(*changes: str, launcher: Command, seq_len: int = SEQ_LEN) -> Command:
    # Random tokens in full rows, as the peer has them.
    data, draw = PEERS / f"tokens-{seq_len}.jsonl", random.Random(0)
    rows = ({"input_ids": draw.choices(range(49152), k=seq_len)} for _ in range(100))
    data.write_text("\n".join(map(json.dumps, rows)))
    settings = {"model.path": MODEL, "data.path": data, "train.output": "none"}
    settings |= {"train.steps": STEPS, "train.threads": 1, "train.seq_len": seq_len}
    settings |= {"train.global_batch": ROWS * RANKS}
    flags = [f"--set={it}" for it in [*(f"{k}={v}" for k, v in settings.items()), *changes]]
    return [*launcher, RANKWISE, "train", ROOT / "config" / "smollm2.toml", "--json", *flags]


def torch_contenders(name: str, kind: str) -> dict[str, Contender]:
    """`rankwise train` has glibc keep freed memory, so the peer also runs that way."""
    torchrun = in_python("torch", "transformers", "peft") / "torchrun"
    launcher: Command = [torchrun, f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
    sizes = map(str, [STEPS, ROWS, SEQ_LEN])
    command: Command = [*launcher, HERE / "torch_train.py", kind, MODEL, *sizes]
    keeping = trainer(command, MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(1 << 40))
    return {name: trainer(command), "  keeping freed memory": keeping}


def against(
    title: str, ours: Contender, peers: dict[str, Contender], rounds: int
) -> tuple[float, float]:
    """Our speed over the fastest peer's, and our memory over the smallest peer's."""
    results = alternate(title, COLUMNS, {"rankwise": ours} | peers, rounds)
    ratios = [over(results, ["rankwise"], peer) for peer in peers]
    return min(speed for speed, _ in ratios), max(memory for _, memory in ratios)


def data_parallel(rounds: int) -> list[Ratio]:
    speed, _ = against("SmolLM2-135M", train_ours(), torch_contenders("PyTorch DDP", "ddp"), rounds)
    return [Ratio("data-parallel: tokens/s over DDP", speed, 1.15)]


def sharding(rounds: int) -> list[Ratio]:
    peers = torch_contenders("PyTorch FSDP2", "fsdp")
    speed, memory = against("stage 3", train_ours("zero.stage=3"), peers, rounds)
    on_disk = [f"offload.{what}=disk" for what in ["params", "grads", "optimizer"]]
    on_disk += ["zero.stage=3", f"offload.dir={PEERS}", "cluster.world_size=1"]
    alone = train_ours(*on_disk, "train.global_batch=1", "train.seq_len=128", launcher=[])
    print_row("one rank, all on disk", alone())
    return [
        Ratio("stage 3: tokens/s over FSDP2", speed, 1.35),
        Ratio("stage 3: peak memory over FSDP2", memory, most=0.6),
    ]


def lora(rounds: int) -> list[Ratio]:
    peers = torch_contenders("PEFT under DDP", "lora")
    speed, memory = against("LoRA", train_ours("lora.rank=16"), peers, rounds)
    return [
        Ratio("LoRA: tokens/s over PEFT", speed, 1.2),
        Ratio("LoRA: peak memory over PEFT", memory, most=0.6),
    ]


def reproducible(rounds: int) -> list[Ratio]:
    """Two micro-batches of 512 tokens on each rank."""

    def compare(stage: int) -> Ratio:
        plain = [f"zero.stage={stage}", f"train.micro_batch={ROWS}"]
        plain += [f"train.global_batch={2 * ROWS * RANKS}"]
        contenders = {
            "reproducible": train_ours(*plain, "train.reproducible=true"),
            "plain": train_ours(*plain),
        }
        results = alternate(f"stage {stage}", COLUMNS, contenders, rounds)
        speed = over(results, ["reproducible"], "plain")[0]
        return Ratio(f"reproducible at stage {stage}: tokens/s over a plain run", speed, 0.85)

    return [compare(0), compare(3)]


def synchronizers(rounds: int) -> list[Ratio]:
    others = {
        "horovod-ef": train_ours("sync.compressor=horovod-ef"),
        "partitioned-ps": train_ours("sync.builder=partitioned-ps", "sync.servers=[0,1]"),
    }
    results = alternate("synchronizers", COLUMNS, {"all-reduce": train_ours()} | others, rounds)
    return [
        Ratio(f"{name}: tokens/s over all-reduce", over(results, [name], "all-reduce")[0])
        for name in others
    ]


def tensor_parallel(rounds: int) -> list[Ratio]:
    """SmolLM2-135M's sizes, with heads that two ranks can halve."""
    sizes = {"path": "none", "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4}
    model = [f"train.global_batch={ROWS}", *(f"model.{k}={v}" for k, v in sizes.items())]
    divided = [*model, f"tensor_parallel.tp_size={RANKS}"]
    contenders = {
        "tp_size = 2": train_ours(*divided),
        "one rank on one core": train_ours(*model, "cluster.world_size=1", launcher=ONE_CORE),
        "sequence_parallel": train_ours(*divided, "tensor_parallel.sequence_parallel=true"),
    }
    results = alternate("8 heads", COLUMNS, contenders, rounds)
    plain, _, by_sequence = (over(results, [it], "one rank on one core")[0] for it in contenders)
    return [
        Ratio("tp_size = 2: tokens/s over one rank", plain, 1.7),
        Ratio("  with sequence_parallel", by_sequence),
    ]


def adamw(rounds: int) -> list[Ratio]:
    programs = in_python("torch", "deepspeed", "ninja")
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    theirs: Command = [programs / "python", HERE / "torch_adamw.py"]
    contenders: dict[str, Contender] = {
        "rankwise": lambda: figures(["cargo", "bench", "--bench=adamw", *MANIFEST], "median_ms"),
        "DeepSpeed": lambda: figures([*theirs, "deepspeed"], "median_ms", PATH=path),
        "PyTorch fused": lambda: figures([*theirs, "fused"], "median_ms"),
    }
    results = alternate("AdamW", ["ms"], contenders, rounds)
    return [Ratio("AdamW: speed", over(results, [*contenders][1:], "rankwise")[0])]
