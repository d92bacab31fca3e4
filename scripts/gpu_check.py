"""What scripts/gpu_check.sh runs. docs/gpus.md says what each part shows."""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
PEERS = ROOT / "benches" / "peers"
REFERENCE = DATA / "tiny-llama" / "train.toml"
DEADLINE = time.monotonic() + 450
# No part begins with less time than this.
LEAST_SECONDS = 45
STEPS, WARM_UP_STEPS = 10, 3
# The relative error that a step's loss and its gradient's norm may have.
TOLERANCES = {"f32": (2e-5, 2e-5), "bf16": (5e-3, 5e-2)}


Json = dict[str, Any]

OFFLOADED: Json = {f"offload.{it}": "cpu" for it in ["params", "grads", "optimizer"]}
OFFLOADED["zero.stage"] = 3
NCCL_LAYOUTS: list[Json] = [
    {"zero.stage": 3},
    {"tensor_parallel.tp_size": 2},
    {"tensor_parallel.tp_size": 2, "tensor_parallel.sequence_parallel": "true"},
    OFFLOADED,
    *({"context_parallel.cp_size": 2, "context_parallel.method": it} for it in ["ring", "ulysses"]),
    {"pipeline_parallel.pp_size": 2, "train.micro_batch": 3},
    {"pipeline_parallel.pp_size": 2, "pipeline_parallel.schedule": "interleaved"},
]
# The share of PyTorch's bandwidth that pinned copies are to reach.
COPY_TARGET = 0.95


@dataclass
class Model:
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


# Each with the rows of a step and the tokens of a row. The sizes are SmolLM2's and Qwen2.5's.
MODELS = {
    "135M": (Model(576, 1536, 30, 9, 3, 49152), 16, 1024),
    "1.5B": (Model(1536, 8960, 28, 12, 2, 151936), 4, 1024),
}
STAND_IN_MODELS = {"tiny": (Model(32, 48, 2, 4, 2, 100), 2, 16)}


class Failure(Exception):
    pass


def time_left(seconds: int) -> float:
    return max(1.0, min(seconds, DEADLINE - time.monotonic()))


def execute(
    command: list[str], seconds: int, variables: dict[str, str] | None = None
) -> tuple[list[Json], str | None]:
    """The JSON lines that a command prints, and why it failed if it did."""
    left = time_left(seconds)
    with subprocess.Popen(
        command, stdout=PIPE, stderr=PIPE, text=True, env=variables, start_new_session=True
    ) as job:
        try:
            output, errors = job.communicate(timeout=left)
        except subprocess.TimeoutExpired:
            # Its children would keep the GPU.
            os.killpg(job.pid, signal.SIGKILL)
            output, errors = job.communicate()
            errors += f"it was ended after {left:.0f} s"
    lines = output.splitlines()
    rest = "\n".join([*(line for line in lines if not line.startswith("{")), errors])
    failure = f"{' '.join(command)}:\n{rest[-4000:]}" if job.returncode != 0 else None
    return [json.loads(line) for line in lines if line.startswith("{")], failure


def run(command: list[str], seconds: int, variables: dict[str, str] | None = None) -> list[Json]:
    lines, failure = execute(command, seconds, variables)
    if failure:
        raise Failure(failure)
    return lines


def train(binary: str, config: Path, settings: Json) -> list[str]:
    flags = [
        f"--set={key}={value}" for key, value in ({"cluster.device": "cuda"} | settings).items()
    ]
    return [binary, "train", str(config), "--json", *flags]


def on_two_ranks(binary: str, command: list[str], shares_a_gpu: bool) -> list[str]:
    """Runs `command` as two processes on NCCL.

    NCCL takes one rank for each GPU of a host, so ranks that share one claim to be on two hosts.
    """
    hosts = "NCCL_HOSTID=rank-$RANKWISE_RANK NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo " * shares_a_gpu
    shell = ["sh", "-c", f'echo "rank $RANKWISE_RANK is $$" >&2; {hosts}exec "$@"', "sh"]
    launcher = [binary, "run", "-n", "2", "--no-bind", "--keep-going", "--"]
    return [*launcher, *shell, *command, "--set=cluster.backend=nccl"]


def show(findings: list[Json]) -> None:
    for found in findings:
        print(f"{found['status']:<12}{found['check']:<32}{found['detail']}")


def doctor(binary: str) -> tuple[dict[str, str], bool]:
    """Returns what each check that passed says, and whether all is well. It needs a GPU."""
    findings, failure = execute([binary, "doctor", "--json", "--require=cuda,nccl"], 150)
    show(findings)
    if failure:
        print(f"FAILED      {failure}")
    details = {it["check"]: it["detail"] for it in findings if it["status"] == "ok"}
    if "cuda" not in details:
        sys.exit("there is no GPU to check")
    return details, failure is None


def conform(binary: str, shares_a_gpu: bool) -> None:
    findings = run(on_two_ranks(binary, [binary, "doctor", "--json"], shares_a_gpu), 90)
    show([it | {"check": f"two ranks: {it['check']}"} for it in findings])
    if not {"device calls", "mismatch"} <= {it["check"] for it in findings if it["status"] == "ok"}:
        raise Failure("two ranks have not checked their calls")


def kill_a_rank(binary: str, shares_a_gpu: bool) -> None:
    steps = train(binary, REFERENCE, {"zero.stage": 3, "train.steps": 1_000_000})
    command = on_two_ranks(binary, steps, shares_a_gpu)
    with subprocess.Popen(
        command, stdout=PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as job:
        watchdog = threading.Timer(time_left(60), os.killpg, [job.pid, signal.SIGKILL])
        watchdog.start()
        victim, killed, lines = None, None, []
        for line in job.stdout or []:
            lines.append(line)
            if found := re.match(r"rank 1 is (\d+)", line):
                victim = int(found[1])
            if victim and not killed and line.startswith('{"step":3,'):
                os.kill(victim, signal.SIGKILL)
                killed = time.monotonic()
        watchdog.cancel()
    output = "".join(lines[-30:])
    if killed is None or job.returncode == -signal.SIGKILL or "rank 1 is gone" not in output:
        raise Failure(f"rank 0 did not name a killed rank and end:\n{output}")
    print(f"ok          rank 0 named a killed rank, and ended in {time.monotonic() - killed:.1f} s")


def compare_copies(details: dict[str, str], is_stand_in: bool) -> None:
    if is_stand_in:
        print("skipped     pinned copies beside PyTorch's, which need a real GPU")
        return
    theirs = run([sys.executable, str(PEERS / "torch_copies.py")], 60)[0]
    ours = map(float, re.findall(r"([\d.]+) GB/s", details["nccl: copies"]))
    for way, rate in zip(["up", "down"], ours, strict=True):
        verdict = "met" if rate >= COPY_TARGET * theirs[way] else "MISSED"
        print(f"pinned copies {way}: {rate:.1f} GB/s, PyTorch {theirs[way]:.1f} GB/s: {verdict}")


def sanitize(binary: str, is_stand_in: bool) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if sanitizer is None or is_stand_in:
        print("skipped     compute-sanitizer, which needs the toolkit and a real GPU")
        return
    step = train(
        binary, REFERENCE, {"cluster.world_size": 1, "train.steps": 1, "train.precision": "bf16"}
    )
    # rankwise checks each call's status itself, and the driver's notes would count as errors.
    flags = ["--error-exitcode=1", "--report-api-errors=no"]
    for tool, command in [("memcheck", [binary, "doctor", "--kernels"]), ("racecheck", step)]:
        run([sanitizer, f"--tool={tool}", *flags, *command], 120)
        print(f"ok          compute-sanitizer's {tool}")


def reference(
    binary: str,
    model: str,
    precision: str,
    layout: Json,
    launch: Callable[[list[str]], list[str]] = list,
) -> None:
    settings = {"train.precision": precision} | layout
    if model == "tiny-llama":
        expected = json.loads((DATA / model / "expected.json").read_text())["clipped"]
    else:
        expected = json.loads((DATA / "families" / "expected.json").read_text())[model]
        settings |= {"model.path": DATA / "families" / model, "train.steps": len(expected)}
    steps = run(launch(train(binary, REFERENCE, settings)), 60)[:-1]
    pairs = list(zip(steps, expected, strict=True))
    errors = [
        max(abs(ours[key] / it[key] - 1) for ours, it in pairs) for key in ["loss", "grad_norm"]
    ]
    text = f"{model} in {precision} with {' '.join(f'{k}={v}' for k, v in layout.items())}"
    text += f": loss {errors[0]:.0e}, norm {errors[1]:.0e}"
    if not all(error < most for error, most in zip(errors, TOLERANCES[precision], strict=True)):
        raise Failure(text)
    print(f"ok          {text}")


def benchmark(
    binary: str, name: str, sizes: tuple[Model, int, int], is_offloaded: bool, is_stand_in: bool
) -> None:
    model, rows, seq_len = sizes
    with tempfile.TemporaryDirectory() as folder:
        data, config, draw = (
            Path(folder) / "tokens.jsonl",
            Path(folder) / "run.toml",
            random.Random(0),
        )
        # A row's last token is only a target, so both sides compute on `seq_len` tokens.
        lines = (
            {"input_ids": draw.choices(range(model.vocab_size), k=seq_len + 1)}
            for _ in range(rows * STEPS)
        )
        data.write_text("\n".join(map(json.dumps, lines)))
        config.write_text("version = 1\n")
        settings: Json = {f"model.{key}": value for key, value in asdict(model).items()}
        settings |= {"data.path": data, "train.steps": STEPS, "train.precision": "bf16"}
        settings |= {"train.global_batch": rows, "train.seq_len": seq_len + 1}
        settings |= {"cluster.world_size": 1, "optimizer.lr": 1e-4, "optimizer.clip_norm": 1.0}
        *ours, last = run(train(binary, config, settings | (OFFLOADED if is_offloaded else {})), 90)
    shape = json.dumps(asdict(model) | {"rows": rows, "seq_len": seq_len, "steps": STEPS})
    peer = [sys.executable, str(PEERS / "torch_llama.py"), shape, "cpu" if is_stand_in else "cuda"]
    peer += ["offload"] * is_offloaded
    # PyTorch cannot run on the stand-ins, and must not load them.
    hidden = {key: value for key, value in os.environ.items() if key != "LD_LIBRARY_PATH"}
    *theirs, memory = run(peer, 90, hidden if is_stand_in else None)

    rates = [median(step["tokens_per_s"] for step in it[WARM_UP_STEPS:]) for it in [ours, theirs]]
    peaks = [last["summary"]["gpu_memory"], memory]
    peer_name = "FSDP2" if is_offloaded else "PyTorch"
    print(f"{name}{', offloaded' * is_offloaded}, {rows} rows of {seq_len}:")
    for side, rate, peak in zip(["rankwise", peer_name], rates, peaks, strict=True):
        allocated, reserved = (peak[key] / 2**30 for key in ["allocated", "reserved"])
        memory_text = f"{allocated:>8.2f} GiB in use{reserved:>8.2f} GiB reserved"
        print(f"  {side:<10}{rate:>10.0f} tokens/s{memory_text}")
    if is_stand_in:
        print("  These are a stand-in's figures and a CPU's. They say nothing of a GPU.")
        return
    speed, size = rates[0] / rates[1], peaks[0]["reserved"] / peaks[1]["reserved"]
    target, is_met = "as fast in less", speed >= 1 and size < 1
    if is_offloaded:
        target, is_met = "faster", speed > 1
    verdict = f"{target}: {'met' if is_met else 'MISSED'}"
    print(f"  {speed:.2f}x {peer_name}'s speed in {size:.2f}x its memory; {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gpu_check.sh", description="Checks and times a GPU build."
    )
    parser.add_argument("binary", type=Path, help="the rankwise program")
    names = ["references", "nccl", "speed", "offload", "sanitizer"]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="the parts to run")
    arguments = parser.parse_args()
    binary = str(arguments.binary.resolve())
    if not os.access(binary, os.X_OK):
        parser.error(f"{binary} is not a program")
    details, is_well = doctor(binary)
    gpus = details["cuda"]
    is_stand_in, shares_a_gpu = "stand-in" in gpus, gpus.count("cuda:") == 1
    failures, models = int(not is_well), STAND_IN_MODELS if is_stand_in else MODELS
    launch = partial(on_two_ranks, binary, shares_a_gpu=shares_a_gpu)
    families = product(["tiny-llama", "llama3", "qwen2", "qwen3"], TOLERANCES, [1, 2])
    by_name: dict[str, list[Callable[[], None]]] = {
        "references": [
            partial(reference, binary, model, precision, {"cluster.world_size": ranks})
            for model, precision, ranks in families
        ],
        "nccl": [
            partial(conform, binary, shares_a_gpu),
            partial(kill_a_rank, binary, shares_a_gpu),
            *(
                partial(reference, binary, "tiny-llama", precision, layout, launch)
                for precision, layout in product(TOLERANCES, NCCL_LAYOUTS)
            ),
        ],
        "speed": [partial(benchmark, binary, *it, False, is_stand_in) for it in models.items()],
        "offload": [
            partial(compare_copies, details, is_stand_in),
            partial(benchmark, binary, *list(models.items())[-1], True, is_stand_in),
        ],
        "sanitizer": [partial(sanitize, binary, is_stand_in)],
    }
    parts = [(name, part) for name in arguments.only for part in by_name[name]]
    left_out: dict[str, None] = {}
    # A GPU may be at hand only once, so one failure does not hide the rest.
    for name, part in parts:
        if time_left(LEAST_SECONDS) < LEAST_SECONDS:
            left_out[name] = None
            continue
        try:
            part()
        except Exception as failure:
            failures += 1
            print(f"FAILED      {type(failure).__name__}: {failure}")
        sys.stdout.flush()
    if left_out:
        print(f"no time was left for some parts; run them with --only {' '.join(left_out)}")
    if failures or left_out:
        sys.exit(f"{failures} checks failed, and {len(left_out)} parts were left out")
    print(f"passed on {gpus}")


if __name__ == "__main__":
    main()
