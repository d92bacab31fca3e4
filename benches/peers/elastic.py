"""What `[elastic]` costs while nothing fails, and how soon training goes on after a kill."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import Contender, Ratio, alternate, launch, over
from training import COLUMNS, ROWS, WARM_UP_STEPS, our_command, train_ours

RANKS, ELASTIC = 3, "elastic.min_ranks=2"


def recovery(*settings: str) -> Contender:
    """Kills rank 0 halfway through a step. Gives the time until the next one ends, less its own."""

    def contend() -> list[float]:
        command = our_command(*settings, ELASTIC, launcher=launch(RANKS, "--elastic"))
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as job,
        ):
            killed, delays = None, []
            for step in map(json.loads, job.stdout or []):
                seconds = step["tokens"] / step["tokens_per_s"] if "step" in step else 0
                if killed and step.get("world_size") == RANKS - 1:
                    delays.append(time.monotonic() - killed - seconds)
                if step.get("step") == WARM_UP_STEPS:
                    time.sleep(seconds / 2)
                    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
                    os.kill(int(ranks[0]), signal.SIGKILL)
                    killed = time.monotonic()
            if job.wait() != 0 or not delays:
                log.seek(0)
                sys.exit(f"the job did not go on:\n{log.read()}")
        return delays[:1]

    return contend


def elastic(rounds: int) -> list[Ratio]:
    ratios = []
    for stage, least in [(0, 0.97), (3, 0.85)]:
        plain = [f"zero.stage={stage}", f"train.global_batch={ROWS * RANKS}"]
        contenders = {
            "elastic": train_ours(*plain, ELASTIC, launcher=launch(RANKS)),
            "plain": train_ours(*plain, launcher=launch(RANKS)),
        }
        speed = over(alternate(f"stage {stage}", COLUMNS, contenders, rounds), ["elastic"], "plain")
        kill = {"a kill": recovery(*plain, f"train.steps={WARM_UP_STEPS + 2}")}
        delay = median(it["a kill"][0] for it in alternate("", ["seconds"], kill, rounds))
        ratios += [
            Ratio(f"elastic at stage {stage}: tokens/s over a plain run", speed[0], least),
            Ratio("  seconds from a kill until it goes on", delay, most=3),
        ]
    return ratios
