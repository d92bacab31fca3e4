#!/usr/bin/env python3
"""Prints the time and the peak memory of a one-step run on 100 MB and on 1 GB of each kind of data.

It needs `cargo build --release`, `pyarrow`, and 2 GB in the temporary folder.
"""

import base64
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MODEL = ["model.hidden_size=16", "model.num_hidden_layers=1", "model.num_attention_heads=2"]
TEMPLATE = "{% for it in messages %}{{ it.role }}: {{ it.content }}\n{% endfor %}"
WORDS = "Each rank adds its part, and the sum reaches all of them. " * 4


def turns(number: int) -> list[dict[str, str]]:
    return [{"role": role, "content": f"{number} {WORDS}"} for role in ["user", "assistant"]]


KINDS: dict[str, Callable[[int], str]] = {
    "ids.jsonl": lambda number: json.dumps({"input_ids": [number % 256, 1, 2, 3]}),
    "text.jsonl": lambda number: json.dumps({"text": f"{number} {WORDS}"}),
    "chats.jsonl": lambda number: json.dumps({"messages": turns(number)}),
    "book.txt": lambda number: f"{number} {WORDS}",
}


def noise(count: int) -> list[str]:
    """Texts of 1 KB that hardly compress, so that a file's rows are about as large as it is."""
    source = random.Random(0)
    return [base64.b64encode(source.randbytes(750)).decode() for _ in range(count)]


def write(path: Path, size: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        # All rows are in one row group, which a reader must not hold whole.
        table = pyarrow.concat_tables([pyarrow.table({"text": noise(10**4)})] * (size // 10**7))
        pyarrow.parquet.write_table(table, path, row_group_size=len(table))
        return
    if path.suffix == ".gz":
        block = gzip.compress(
            "".join(json.dumps({"text": it}) + "\n" for it in noise(1000)).encode()
        )
    else:
        block = "".join(KINDS[path.name](number) + "\n" for number in range(1000)).encode()
    with path.open("wb") as file:
        file.writelines(block for _ in range(size // len(block)))


def train(folder: Path, *settings: str) -> tuple[float, float]:
    """Gives the seconds, and the peak resident MiB."""
    command: list[str | Path] = [ROOT / "target" / "release" / "rankwise", "train"]
    command += [folder / "run.toml", *(f"--set={it}" for it in settings)]
    start = time.perf_counter()
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main(folder: Path) -> None:
    (folder / "run.toml").write_text("[train]\nsteps = 1\n")
    train(folder, *MODEL, f"data.path={ROOT / 'README.md'}", f"train.output={folder / 'model'}")
    prompt = "{% if add_generation_prompt %}assistant: {% endif %}"
    (folder / "model" / "chat_template.jinja").write_text(TEMPLATE + prompt)
    for name in [*KINDS, "text.parquet", "text.jsonl.gz"]:
        figures = []
        for size in [10**8, 10**9]:
            # A child's peak starts at its parent's, so this process must stay small.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write, folder / name, size).result()
            figures.append(
                train(folder, f"model.path={folder / 'model'}", f"data.path={folder / name}")
            )
        (folder / name).unlink()
        cells = (f"{seconds:6.1f} s {peak:5.0f} MiB" for seconds, peak in figures)
        print(f"{name:<14}", *cells, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
