"""What scripts/gpu_check.sh runs. docs/gpus.md says what each part shows."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DATA = ROOT / "tests" / "data"
REFERENCE = DATA / "tiny-llama" / "train.toml"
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


def run(command: list[str], seconds: int, variables: dict[str, str] | None = None) -> list[Json]:
    """The JSON lines that a command prints."""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=variables
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"{' '.join(command)} took over {seconds} s") from None
    if done.returncode != 0:
        raise Failure(f"{' '.join(command)} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def train(binary: str, config: Path, settings: Json) -> list[str]:
    flags = [
        f"--set={key}={value}" for key, value in ({"cluster.device": "cuda"} | settings).items()
    ]
    return [binary, "train", str(config), "--json", *flags]


def doctor(binary: str) -> str:
    """Returns the names of the GPUs."""
    findings = run([binary, "doctor", "--json", "--require=cuda,nccl"], 120)
    for found in findings:
        print(f"{found['status']:<12}{found['check']:<32}{found['detail']}")
    return str(next(found["detail"] for found in findings if found["check"] == "cuda"))


def sanitize(binary: str, is_stand_in: bool) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if sanitizer is None or is_stand_in:
        print("skipped     compute-sanitizer, which needs the toolkit and a real GPU")
        return
    step = train(
        binary, REFERENCE, {"cluster.world_size": 1, "train.steps": 1, "train.precision": "bf16"}
    )
    for tool, command in [("memcheck", [binary, "doctor", "--kernels"]), ("racecheck", step)]:
        run([sanitizer, f"--tool={tool}", "--error-exitcode=1", *command], 90)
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
    text = f"{model} in {precision} on {ranks} by {backend}: loss {errors[0]:.0e}, norm {errors[1]:.0e}"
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
        print(
            f"  {side:<10}{rate:>10.0f} tokens/s{allocated:>8.2f} GiB in use{reserved:>8.2f} GiB reserved"
        )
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
    try:
        gpus = doctor(binary)
    except Failure as failure:
        sys.exit(str(failure))
    is_stand_in, failures = "stand-in" in gpus, 0
    # NCCL takes only one rank for each GPU.
    layouts = [(1, "in-memory"), (2, "nccl" if gpus.count("cuda:") > 1 else "in-memory")]
    parts = [partial(sanitize, binary, is_stand_in)]
    for model, precision, layout in product(
        ["tiny-llama", "llama3", "qwen2", "qwen3"], TOLERANCES, layouts
    ):
        parts.append(partial(reference, binary, model, precision, *layout))
    for name, sizes in (STAND_IN_MODELS if is_stand_in else MODELS).items():
        parts.append(partial(benchmark, binary, name, *sizes, is_stand_in))
    # A GPU may be at hand only once, so one failure does not hide the rest.
    for part in parts:
        try:
            part()
        except Failure as failure:
            failures += 1
            print(f"FAILED      {failure}")
        sys.stdout.flush()
    if failures:
        sys.exit(f"{failures} checks failed")
    print(f"passed on {gpus}")


if __name__ == "__main__":
    main()
