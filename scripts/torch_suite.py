"""Runs the installed PyTorch's own distributed tests with rankwise under the name `gloo`.

A test that passes with the real Gloo must pass, or be in torch_suite_exceptions.txt.
Usage: torch_suite.py [RANKS [PATTERN]]
"""

import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path

RANKS, PATTERN = [*sys.argv[1:], *["2", ""][len(sys.argv) - 1 :]][:2]
FOLDER = tempfile.TemporaryDirectory()
# The suite reads these when it is imported.
os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": RANKS, "TEMP_DIR": FOLDER.name}
os.environ |= {"INIT_METHOD": f"file://{FOLDER.name}/store", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"OMP_NUM_THREADS": "1", "DISTRIBUTED_TESTS_DEFAULT_TIMEOUT": "60"}

import rankwise  # noqa: E402
import torch._dynamo  # noqa: E402, F401  Each rank would import it again.
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):  # type: ignore[misc]
    uses_rankwise = True

    def setUp(self) -> None:
        super().setUp()
        # A spawned rank would take seconds to import PyTorch.
        self._start_processes(multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, *arguments: object, **named: object) -> None:
        if cls.uses_rankwise:
            rankwise.register("gloo")
            assert dist.Backend._plugins["GLOO"].creator_fn.func.__module__.startswith("rankwise")
        with open(Path(FOLDER.name).with_suffix(".log"), "a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        super()._run(*arguments, **named)


def outcome(name: str, uses_rankwise: bool) -> tuple[str, str]:
    """Whether a test has passed, failed or been skipped, and what it said."""
    Suite.uses_rankwise, result = uses_rankwise, unittest.TestResult()
    unittest.TestSuite([Suite(name)]).run(result)
    said = "".join(text for _, text in result.errors + result.failures)
    return "failed" if said else "skipped" if result.skipped else "passed", said


def main() -> None:
    listed = Path(__file__).with_name("torch_suite_exceptions.txt").read_text().splitlines()
    excepted = {line.split()[0] for line in listed if line and not line.startswith("#")}
    counts, wrong = dict[str, int](), list[str]()
    for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
        if PATTERN not in name:
            continue
        state, said = outcome(name, True)
        if state == "failed" and name in excepted:
            state = "excepted"
        elif state == "failed" and outcome(name, False)[0] != "passed":
            state = "failed with Gloo too"
        elif state == "skipped" and outcome(name, False)[0] == "passed":
            print(f"{name}: it is skipped, and passes with Gloo", flush=True)
            wrong.append(name)
        elif state == "failed" or state == "passed" and name in excepted:
            print(f"{name}: {said or 'it passes, and needs no exception'}", flush=True)
            wrong.append(name)
        counts[state] = counts.get(state, 0) + 1
    print(f"on {RANKS} ranks:", ", ".join(f"{count} {state}" for state, count in counts.items()))
    Path(FOLDER.name).with_suffix(".log").unlink(missing_ok=True)
    if wrong or not counts.get("passed"):
        sys.exit(f"wrong: {wrong}")


if __name__ == "__main__":
    main()
