"""What scripts/gpu_check.sh runs. docs/gpus.md says what each part shows."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from subprocess import PIPE
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
REFERENCE = DATA / "tiny-llama" / "train.toml"
DEADLINE = time.monotonic() + 450
STEPS, WARM_UP_STEPS = 10, 3
# The relative error that a step's loss and its gradient's norm may have.
TOLERANCES = {"f32": (2e-5, 2e-5), "bf16": (5e-3, 5e-2)}

Json = dict[str, Any]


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


def execute(
    command: list[str], seconds: int, variables: dict[str, str] | None = None
) -> tuple[list[Json], str | None]:
    """The JSON lines that a command prints, and why it failed if it did."""
    left = max(1.0, min(seconds, DEADLINE - time.monotonic()))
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


def doctor(binary: str) -> tuple[str, bool]:
    """Returns the names of the GPUs, and whether all is well. With no GPU, it ends the program."""
    findings, failure = execute([binary, "doctor", "--json", "--require=cuda,nccl"], 150)
    for found in findings:
        print(f"{found['status']:<12}{found['check']:<32}{found['detail']}")
    if failure:
        print(f"FAILED      {failure}")
    names = [it["detail"] for it in findings if it["check"] == "cuda" and it["status"] == "ok"]
    if not names:
        sys.exit("there is no GPU to check")
    return names[0], failure is None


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


def reference(binary: str, model: str, precision: str, ranks: int, backend: str) -> None:
    settings: Json = {
        "train.precision": precision,
        "cluster.world_size": ranks,
        "cluster.backend": backend,
    }
    if model == "tiny-llama":
        expected = json.loads((DATA / model / "expected.json").read_text())["clipped"]
    else:
        expected = json.loads((DATA / "families" / "expected.json").read_text())[model]
        settings |= {"model.path": DATA / "families" / model, "train.steps": len(expected)}
    steps = run(train(binary, REFERENCE, settings), 60)[:-1]
    pairs = list(zip(steps, expected, strict=True))
    errors = [
        max(abs(ours[key] / it[key] - 1) for ours, it in pairs) for key in ["loss", "grad_norm"]
    ]
    text = f"{model} in {precision} on {ranks} by {backend}"
    text += f": loss {errors[0]:.0e}, norm {errors[1]:.0e}"
    if not all(error < most for error, most in zip(errors, TOLERANCES[precision], strict=True)):
        raise Failure(text)
    print(f"ok          {text}")


def benchmark(
    binary: str, name: str, model: Model, rows: int, seq_len: int, is_stand_in: bool
) -> None:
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
        *ours, last = run(train(binary, config, settings), 90)
    sizes = asdict(model) | {"rows": rows, "seq_len": seq_len, "steps": STEPS}
    peer = [sys.executable, str(ROOT / "benches" / "peers" / "torch_llama.py"), json.dumps(sizes)]
    # PyTorch cannot run on the stand-ins, and must not load them.
    hidden = {key: value for key, value in os.environ.items() if key != "LD_LIBRARY_PATH"}
    *theirs, memory = run([*peer, "cpu"], 90, hidden) if is_stand_in else run([*peer, "cuda"], 90)

    rates = [median(step["tokens_per_s"] for step in it[WARM_UP_STEPS:]) for it in [ours, theirs]]
    peaks = [last["summary"]["gpu_memory"], memory]
    print(f"{name}, {rows} rows of {seq_len}:")
    for side, rate, peak in zip(["rankwise", "PyTorch"], rates, peaks, strict=True):
        allocated, reserved = (peak[key] / 2**30 for key in ["allocated", "reserved"])
        memory_text = f"{allocated:>8.2f} GiB in use{reserved:>8.2f} GiB reserved"
        print(f"  {side:<10}{rate:>10.0f} tokens/s{memory_text}")
    if is_stand_in:
        print("  These are a stand-in's figures and a CPU's. They say nothing of a GPU.")
        return
    speed, size = rates[0] / rates[1], peaks[0]["reserved"] / peaks[1]["reserved"]
    verdict = "met" if speed >= 1 and size < 1 else "MISSED"
    print(f"  {speed:.2f}x PyTorch's speed in {size:.2f}x its memory; as fast in less: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="gpu_check.sh", description="Checks and times a GPU build."
    )
    parser.add_argument("binary", type=Path, help="the rankwise program")
    binary = str(parser.parse_args().binary.resolve())
    if not os.access(binary, os.X_OK):
        parser.error(f"{binary} is not a program")
    gpus, is_well = doctor(binary)
    is_stand_in, failures = "stand-in" in gpus, int(not is_well)
    # NCCL takes only one rank for each GPU.
    layouts = [(1, "in-memory"), (2, "nccl" if gpus.count("cuda:") > 1 else "in-memory")]
    parts = []
    for model, precision, layout in product(
        ["tiny-llama", "llama3", "qwen2", "qwen3"], TOLERANCES, layouts
    ):
        parts.append(partial(reference, binary, model, precision, *layout))
    for name, sizes in (STAND_IN_MODELS if is_stand_in else MODELS).items():
        parts.append(partial(benchmark, binary, name, *sizes, is_stand_in))
    parts.append(partial(sanitize, binary, is_stand_in))
    # A GPU may be at hand only once, so one failure does not hide the rest.
    for part in parts:
        try:
            part()
        except Exception as failure:
            failures += 1
            print(f"FAILED      {type(failure).__name__}: {failure}")
        sys.stdout.flush()
    if failures:
        sys.exit(f"{failures} checks failed")
    print(f"passed on {gpus}")


if __name__ == "__main__":
    main()
