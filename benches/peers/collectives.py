"""Collectives beside Open MPI, MPICH, Intel MPI and Gloo. Times are in µs."""

import json
import os
import platform
import tempfile
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from harness import (
    HERE,
    MANIFEST,
    PEERS,
    RANKWISE,
    Command,
    Contender,
    Ratio,
    alternate,
    figures,
    in_python,
    launch,
    over,
    print_row,
    run,
)

Sizes = dict[str, int]
SIZES: Sizes = {"8 B": 8, "4 KiB": 4 << 10, "64 KiB": 64 << 10}
SIZES |= {"1 MiB": 1 << 20, "16 MiB": 16 << 20, "128 MiB": 128 << 20}

BOUND = {"openmpi": ["--bind-to", "core", "--allow-run-as-root"], "mpich": ["-bind-to", "core"]}


def sizes_from(least: int) -> Sizes:
    return {name: size for name, size in SIZES.items() if size >= least}


def timed(command: Command, sizes: Sizes) -> Contender:
    return lambda: figures([*command, *map(str, sizes.values())], "median_us")


@cache
def mpi_driver(package: str) -> Path:
    prefix, driver = PEERS / package, PEERS / f"{package}_driver"
    if not prefix.exists():
        run(["micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", package])
    compiler: Command = [prefix / "bin" / "mpicc", "-O2", HERE / "mpi_driver.c", "-o", driver]
    run([*compiler, f"-Wl,-rpath,{prefix}/lib"], OMPI_CC="cc", MPICH_CC="cc")
    return driver


def mpi(package: str, flags: Command, op: str = "all-reduce", sizes: Sizes = SIZES) -> Contender:
    return timed([PEERS / package / "bin" / "mpirun", *flags, mpi_driver(package), op], sizes)


@cache
def intel_mpi_job() -> Command:
    programs, driver = in_python("impi-rt", "impi-devel", name="impi"), PEERS / "impi_driver"
    prefix = programs.parent
    library = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    run(["cc", "-O2", HERE / "mpi_driver.c", "-o", driver, *library])
    variables = [f"I_MPI_ROOT={prefix}", "I_MPI_FABRICS=shm", "I_MPI_PIN_DOMAIN=1"]
    variables += [f"PATH={programs}:{os.environ['PATH']}", f"LD_LIBRARY_PATH={prefix}/lib"]
    return ["env", *variables, "mpiexec.hydra", "-localhost", "127.0.0.1", "-n", "2", driver]


@cache
def compiled(compiler: str, source: str, library: str) -> Path:
    program = (PEERS / source).with_suffix("")
    run([compiler, "-O3", "-march=native", HERE / source, "-o", program, library])
    return program


def gloo(op: str = "all-reduce", sizes: Sizes = SIZES, *flags: str) -> Contender:
    driver = compiled("c++", "gloo_driver.cc", "-lgloo")

    def contend() -> list[float]:
        with tempfile.TemporaryDirectory() as store:
            return timed([*launch(2, *flags), driver, store, op], sizes)()

    return contend


def all_peers(op: str = "all-reduce", sizes: Sizes = SIZES) -> dict[str, Contender]:
    peers = {
        "Open MPI": mpi("openmpi", ["-n", "2", *BOUND["openmpi"]], op, sizes),
        "MPICH": mpi("mpich", ["-n", "2", *BOUND["mpich"]], op, sizes),
    }
    if platform.machine() == "x86_64":
        peers["Intel MPI"] = timed([*intel_mpi_job(), op], sizes)
    return peers | {"Gloo": gloo(op, sizes)}


def bench(
    *flags: str, sizes: Sizes = SIZES, launcher: Command = (), caller: str = "thread"
) -> Contender:
    listed = ",".join(map(str, sizes.values()))
    command: Command = [*(launcher or launch()), RANKWISE, "bench", "--json", "--bytes", listed]
    return lambda: figures([*command, f"--caller={caller}", *flags], "median_us")


def speeds(
    title: str, ours: Contender, peers: dict[str, Contender], rounds: int, sizes: Sizes = SIZES
) -> list[float]:
    """Our speed over the best peer's, at each size."""
    results = alternate(title, list(sizes), {"rankwise": ours} | peers, rounds)
    ratios = over(results, list(peers), "rankwise")
    print_row("speed over the best peer", ratios)
    return ratios


def shared_memory(rounds: int) -> list[Ratio]:
    peers = all_peers()
    ours = {
        "rankwise": bench(),
        "  on the arbiter": bench(caller="arbiter"),
        "  on shared buffers": bench("--buffers=shared"),
        "memory floor": timed([compiled("cc", "memory_floor.c", "-pthread")], SIZES),
    }
    results = alternate("all-reduce", list(SIZES), ours | peers, rounds)
    ratios = over(results, list(peers), "rankwise")
    print_row("speed over the best peer", ratios)
    print_row("  on the arbiter", over(results, list(peers), "  on the arbiter"))
    times = {name: [r[name] for r in results] for name in ["rankwise", *peers]}
    (PEERS / "all-reduce.json").write_text(json.dumps({"sizes": SIZES, "rounds": times}))

    targets = zip(SIZES, ratios, [0.8, 1.3, 1.5, 1.3, 1.7, 2], strict=True)
    print_row("  on shared buffers", over(results, list(peers), "  on shared buffers"))
    print_row("time over the memory floor", over(results, ["rankwise"], "memory floor"))
    floor = over(results, ["  on shared buffers"], "memory floor")[-1]
    return [
        *(Ratio(f"all-reduce of {size}: speed", ratio, least) for size, ratio, least in targets),
        Ratio("128 MiB on shared buffers: time over the memory floor", floor, most=1.4),
    ]


def draw(picture: Path) -> None:
    """Plots what `shared_memory` measured last."""
    run([in_python("matplotlib") / "python", HERE / "plot.py", PEERS / "all-reduce.json", picture])


def tcp(rounds: int) -> list[Ratio]:
    ours = bench("--set=cluster.backend=tcp", "--set=cluster.shared_memory=false")
    only_tcp = ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self"]
    only_tcp += ["--mca", "btl_tcp_if_include", "lo"]
    apart = ["-n", "2", *BOUND["mpich"], "-genv", "MPIR_CVAR_NOLOCAL", "1"]
    on_ucx = ["-genv", "UCX_TLS", "tcp,self", "-genv", "UCX_NET_DEVICES", "lo"]
    on_libfabric = ["-genv", "MPIR_CVAR_CH4_NETMOD", "ofi", "-genv", "FI_PROVIDER", "tcp"]
    on_libfabric += ["-genv", "FI_TCP_IFACE", "lo"]
    peers = {
        "Open MPI": mpi("openmpi", ["-n", "2", *BOUND["openmpi"], *only_tcp]),
        "MPICH on UCX": mpi("mpich", [*apart, *on_ucx]),
        "MPICH on libfabric": mpi("mpich", [*apart, *on_libfabric]),
        "Gloo": gloo(),
        # It has a thread of its own for its sockets.
        "Gloo, unbound": gloo("all-reduce", SIZES, "--no-bind"),
    }
    ratios = speeds("all-reduce over TCP", ours, peers, rounds)
    return [
        Ratio("all-reduce over TCP: speed, geometric mean", geometric_mean(ratios), 1.3),
        Ratio("all-reduce over TCP: speed at the worst size", min(ratios), 0.95),
    ]


def other_collectives(rounds: int) -> list[Ratio]:
    def compare(op: str) -> Ratio:
        ratios = speeds(op, bench("--op", op), all_peers(op), rounds)
        return Ratio(f"{op}: speed, geometric mean", geometric_mean(ratios), 1.2)

    return [compare(op) for op in ["all-gather", "reduce-scatter", "broadcast", "all-to-all"]]


def halves(rounds: int) -> list[Ratio]:
    sizes, types = sizes_from(1 << 20), ["f16", "bf16"]
    contenders = {dtype: bench("--dtype", dtype, sizes=sizes) for dtype in [*types, "f32"]}
    results = alternate("all-reduce by type", list(sizes), contenders, rounds)
    worst = {dtype: max(over(results, [dtype], "f32")) for dtype in types}
    return [
        Ratio(f"{dtype} all-reduce: time over f32 at the worst size", ratio, most=1.3)
        for dtype, ratio in worst.items()
    ]


def crowded(rounds: int) -> list[Ratio]:
    """Open MPI is told that it is oversubscribed, so that it yields. It runs bound and unbound."""
    two_cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    taskset = ["taskset", "-c", two_cores]
    mpirun: Command = [*taskset, PEERS / "openmpi" / "bin" / "mpirun", "--allow-run-as-root"]
    mpirun = [*mpirun, "-n", "4", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    program: Command = [mpi_driver("openmpi"), "all-reduce"]
    bound = ["--cpu-set", two_cores, "--bind-to", "core:overload-allowed"]
    peers = {
        "Open MPI": timed([*mpirun, "--bind-to", "none", *program], SIZES),
        "Open MPI, bound": timed([*mpirun, *bound, *program], SIZES),
    }
    ours = bench(launcher=[*taskset, *launch(4)])
    ratios = speeds("four ranks on two cores", ours, peers, rounds)
    return [Ratio("four ranks on two cores: speed, geometric mean", geometric_mean(ratios), 1.5)]


def libraries(rounds: int) -> list[Ratio]:
    """What rankwise adds to a library. MPICC and MPIRUN choose the MPI."""
    compiler, launcher = os.environ.get("MPICC", "mpicc"), os.environ.get("MPIRUN", "mpirun")
    # The bindings do not notice when MPICC changes.
    run(["cargo", "clean", "--release", "-p", "mpi-sys", *MANIFEST])
    run(["cargo", "build", "--release", "--features", "mpi,gloo", *MANIFEST])
    driver = PEERS / "own_mpi_driver"
    run([compiler, "-O2", HERE / "mpi_driver.c", "-o", driver])
    package = "mpich" if "HYDRA" in run([launcher, "--version"]) else "openmpi"
    mpirun: Command = [launcher, "-n", "2", *BOUND[package]]
    # A blocking call would copy its buffers for the library.
    on_mpi = bench("--set=cluster.backend=mpi", launcher=mpirun, caller="arbiter")
    speeds("on MPI", on_mpi, {"MPI": timed([*mpirun, driver, "all-reduce"], SIZES)}, rounds)
    on_gloo = bench("--set=cluster.backend=gloo", caller="arbiter")
    speeds("on Gloo", on_gloo, {"Gloo": gloo()}, rounds)
    return []
