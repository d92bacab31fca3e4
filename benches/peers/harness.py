"""Runs contenders in turn, and prints their figures."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PEERS = ROOT / "target" / "peers"
RANKWISE = ROOT / "target" / "release" / "rankwise"
MANIFEST: list[str | Path] = ["--manifest-path", ROOT / "Cargo.toml"]

Command = Sequence[str | Path]
# Runs once and gives one figure for each column.
Contender = Callable[[], list[float]]
Round = dict[str, list[float]]


@dataclass
class Ratio:
    """A result, with the bounds of its target if it has one."""

    name: str
    value: float
    least: float | None = None
    most: float | None = None


def launch(ranks: int = 2, *flags: str) -> list[str | Path]:
    return [RANKWISE, "run", "-n", str(ranks), *flags, "--"]


def run(command: Command, **variables: str) -> str:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def figures(command: Command, key: str, **variables: str) -> list[float]:
    lines = run(command, **variables).splitlines()
    rows = [json.loads(line) for line in lines if line.startswith("{")]
    return [row[key] for row in rows if key in row]


def in_python(*packages: str, name: str = "venv") -> Path:
    """The programs of an environment that has these packages."""
    programs = PEERS / name / "bin"
    if not programs.exists():
        run([sys.executable, "-m", "venv", programs.parent])
    run([programs / "pip", "install", *packages])
    return programs


def print_row(name: str, cells: Sequence[float | str]) -> None:
    shown = (cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells)
    print(f"{name:<32}" + "".join(f"{cell:>12}" for cell in shown), flush=True)


def alternate(
    title: str, columns: Sequence[str], contenders: dict[str, Contender], rounds: int
) -> list[Round]:
    """A virtual machine's speed drifts, so each round has every contender. Prints the medians."""
    results = [{name: contend() for name, contend in contenders.items()} for _ in range(rounds)]
    print()
    print_row(title, columns)
    for name in contenders:
        print_row(name, [median(cells) for cells in zip(*(r[name] for r in results), strict=True)])
    return results


def over(results: list[Round], above: Sequence[str], below: str) -> list[float]:
    """For each column, the median over the rounds of the least of `above` over `below`."""
    return [
        median(min(r[name][column] for name in above) / r[below][column] for r in results)
        for column in range(len(results[0][below]))
    ]


def print_ratios(ratios: Sequence[Ratio]) -> None:
    print(f"\n{'':<64}{'ratio':>8}  target")
    for it in ratios:
        target = ""
        if it.least is not None:
            target = f"at least {it.least}: {'met' if it.value >= it.least else 'MISSED'}"
        if it.most is not None:
            target = f"at most {it.most}: {'met' if it.value <= it.most else 'MISSED'}"
        print(f"{it.name:<64}{it.value:>8.2f}  {target}")
