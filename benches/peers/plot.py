"""Draws all-reduce speeds over the best peer's. Usage: plot.py TIMES.json OUT.svg"""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib import pyplot, rcParams

COLOURS = {"rankwise": "#d9480f", "Open MPI": "#1c7ed6", "MPICH": "#37b24d", "Gloo": "#868e96"}
COLOURS |= {"Intel MPI": "#7048e8"}


def main() -> None:
    measured = json.loads(Path(sys.argv[1]).read_text())
    sizes, rounds = list(measured["sizes"]), measured["rounds"]
    peers = [times for name, times in rounds.items() if name != "rankwise"]
    # The least time of any peer, by round and size.
    best = [[min(cell) for cell in zip(*row, strict=True)] for row in zip(*peers, strict=True)]

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rankwise"})
    figure, axes = pyplot.subplots(figsize=(7.5, 3), layout="constrained")
    for place, (name, times) in enumerate(rounds.items()):
        speeds = [
            median(least[size] / own[size] for least, own in zip(best, times, strict=True))
            for size in range(len(sizes))
        ]
        width = 0.8 / len(rounds)
        lefts = [size - 0.4 + (place + 0.5) * width for size in range(len(sizes))]
        bars = axes.bar(lefts, speeds, width, label=name, color=COLOURS[name])
        if name == "rankwise":
            axes.bar_label(bars, fmt="%.1f×")
    axes.set_xticks(range(len(sizes)), sizes)
    axes.set(
        title="f32 all-reduce, two processes on one machine", ylabel="speed over the best peer"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.1)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
