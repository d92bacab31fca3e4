"""Context and pipeline parallelism beside one rank, and `rankwise plan` beside measured steps."""

import json
from statistics import median

from harness import Contender, Ratio, alternate, over, run
from training import COLUMNS, LAUNCH, ONE_CORE, SEQ_LEN, our_command, train_ours, trainer

ALONE = "one rank on one core"
# SmolLM2-135M's sizes.
SIZES = {"path": "none", "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SIZES |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def fresh(layers: int) -> list[str]:
    return [f"model.{k}={v}" for k, v in (SIZES | {"num_hidden_layers": layers}).items()]


def train(seq_len: int, *changes: str) -> Contender:
    """The steps are long, so one warms up and two count."""
    launcher = ONE_CORE if "cluster.world_size=1" in changes else LAUNCH
    return trainer(our_command("train.steps=3", *changes, launcher=launcher, seq_len=seq_len), 1)


def context_parallel(rounds: int) -> list[Ratio]:
    model = [*fresh(4), "train.global_batch=1"]
    contenders = {
        "cp_size = 2": train(8193, *model, "context_parallel.cp_size=2"),
        ALONE: train(8193, *model, "cluster.world_size=1"),
    }
    results = alternate("4 layers, 8,192 tokens", COLUMNS, contenders, rounds)
    return [
        Ratio("cp_size = 2: tokens/s over one rank", over(results, ["cp_size = 2"], ALONE)[0], 1.7)
    ]


def pipeline_parallel(rounds: int) -> list[Ratio]:
    batch = ["train.global_batch=16", "train.micro_batch=1"]
    divided = [*batch, "pipeline_parallel.pp_size=2"]
    contenders = {
        "1f1b": train(256, *divided),
        ALONE: train(256, *batch, "cluster.world_size=1"),
        "interleaved": train(256, *divided, "pipeline_parallel.schedule=interleaved"),
    }
    results = alternate("16 micro-batches", COLUMNS, contenders, rounds)
    speed, memory = over(results, ["1f1b"], ALONE)
    return [
        Ratio("pp_size = 2: tokens/s over one rank", speed, 1.7),
        Ratio("pp_size = 2: peak memory over one rank", memory, most=0.8),
        Ratio("  interleaved: tokens/s over one rank", over(results, ["interleaved"], ALONE)[0]),
    ]


def plan(rounds: int) -> list[Ratio]:
    rows, seq_len = 4, SEQ_LEN
    layouts = {
        "data-parallel": "zero.stage=0",
        "stage 3": "zero.stage=3",
        "tp_size = 2": "tensor_parallel.tp_size=2",
        "cp_size = 2": "context_parallel.cp_size=2",
        "pp_size = 2": "pipeline_parallel.pp_size=2",
    }

    def both(layout: str) -> Contender:
        changes = [layout, f"train.global_batch={rows}", "cluster.world_size=2"]
        command = ["plan" if it == "train" else it for it in our_command(*changes, launcher=[])]

        def contend() -> list[float]:
            predicted = json.loads(run(command))["configured"]["step_seconds"]
            measured = rows * seq_len / train_ours(*changes)()[0]
            return [predicted, measured, predicted / measured]

        return contend

    contenders = {name: both(layout) for name, layout in layouts.items()}
    results = alternate("seconds a step", ["predicted", "measured", "ratio"], contenders, rounds)
    ratios = [median(it[name][2] for it in results) for name in layouts]
    return [
        Ratio("plan: the lowest predicted over measured time", min(ratios), 0.75),
        Ratio("plan: the highest", max(ratios), most=1.25),
    ]
