"""Builds the stand-in libcuda.so.1, once for each state of its sources."""

import fcntl
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

import cudatrainer.device.toolkit  # noqa: F401 (it points NVIDIA's search at the system's toolkit)

SOURCES = Path(__file__).parent / "src"
BUILDS = Path(__file__).parent.parent.parent / "build" / "emulator"
# Float results must be those of single instructions, so nothing may be fused.
FLAGS = "-std=c++20 -O2 -ftree-vectorize -fvect-cost-model=dynamic -march=native -ffp-contract=off -fno-math-errno"
FLAGS += " -fno-trapping-math -fPIC -fvisibility-inlines-hidden -Wall"


def cuda_header():
    """The header of the installed CUDA wheels or of the system's toolkit, or None."""
    folder = find_nvidia_header_directory("cudart")
    return next(Path(folder).glob("cuda.h"), None) if folder else None


def compiler(*arguments):
    try:
        return subprocess.run(["g++", *FLAGS.split(), *arguments], check=True, stdout=subprocess.PIPE).stdout
    except FileNotFoundError:
        sys.exit("error: the emulator needs g++ 11 or later")
    except subprocess.CalledProcessError:
        sys.exit("error: the emulator did not build; it needs g++ 11 or later")


def build():
    """Returns the folder that holds the library."""
    header = cuda_header() or sys.exit("error: the emulator needs cuda.h; install the cu12 or cu13 extra")
    digest = hashlib.sha256(compiler("-E", "-dM", "-xc++", os.devnull))  # names the compiler and the processor
    for source in [Path(__file__), header, *sorted(SOURCES.iterdir())]:
        digest.update(source.read_bytes())
    folder = BUILDS / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # numba looks for this name first, and must not find a real driver. It also marks the build as whole.
        link = folder / "libcuda.so"
        if not link.exists():
            print("Building the emulator ...", file=sys.stderr)
            objects = {source: folder / f"{source.stem}.o" for source in sorted(SOURCES.glob("*.cpp"))}
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(lambda cpp: compiler("-isystem", header.parent, "-c", cpp, "-o", objects[cpp]), objects))
            compiler("-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic", *objects.values(), "-o", f"{link}.1", "-ldl")
            link.symlink_to("libcuda.so.1")
    return folder


if __name__ == "__main__":
    print(build())
