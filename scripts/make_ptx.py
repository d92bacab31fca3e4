#!/usr/bin/env python3
"""Compiles the CUDA kernels to the PTX that the crate ships. It needs no GPU.

Run it with the Python of an environment that has scripts/nvidia-requirements.txt installed.
"""

import argparse
import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

CUDA = Path(__file__).resolve().parent.parent / "engine" / "src" / "compute" / "cuda"
SOURCE, PTX = CUDA / "kernels" / "all.cu", CUDA / "kernels.ptx"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
# Without fused multiply-adds, the optimizers give the bits of the host's.
OPTIONS = ["--gpu-architecture=compute_80", "--std=c++17", "--fmad=false", "--device-int128"]
# A driver refuses PTX that declares a later version than its own. This is that of CUDA 12.0, and
# ptxas fails below if an instruction needs more.
PTX_VERSION = "8.0"
GPUS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def compile_to_ptx() -> str:
    folder = NVIDIA / "cuda_nvrtc" / "lib"
    ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.*"))), ctypes.RTLD_GLOBAL)
    nvrtc = ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE.read_bytes(), b"all.cu", 0, None, None)
    options = [it.encode() for it in [*OPTIONS, f"--include-path={SOURCE.parent}"]]
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )

    def text(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.value.decode()

    if status != 0 or text("ProgramLog"):
        sys.exit(f"NVRTC gave the status {status}:\n{text('ProgramLog')}")
    return re.sub(r"(?m)^\.version .*$", f".version {PTX_VERSION}", text("PTX"), count=1)


def check_assembly() -> None:
    """Fails if any GPU would spill registers, or keep anything else in local memory."""
    strict = ["--warn-on-spills", "--warn-on-local-memory-usage", "--warning-as-error"]
    for gpu in GPUS:
        command = [str(NVIDIA / "cuda_nvcc" / "bin" / "ptxas"), f"--gpu-name={gpu}", *strict]
        subprocess.run([*command, f"--output-file={os.devnull}", str(PTX)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, and write nothing")
    is_check, ptx = parser.parse_args().check, compile_to_ptx()
    if re.search(r"\b(atom|red)\.", ptx):
        sys.exit("a kernel uses atomics, whose order differs from run to run")
    if not is_check:
        PTX.write_text(ptx)
    elif PTX.read_text() != ptx:
        sys.exit(f"{PTX.name} is not that of today's kernels; run scripts/make_ptx.py")
    check_assembly()


if __name__ == "__main__":
    main()
