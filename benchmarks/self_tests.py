"""Runs selfTest on a net of each kind of table and of L1, all at once, since most of their time goes to compiling."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

from cudatrainer.device import usable_cores

# Bucketed tables; a flat one; listed ones, with PSQT and 32 outputs; and float rows. None keeps the net's own width.
WIDTHS = {"caissa-15": None, "bullet-simple": None, "stockfish-19": 160, "bullet-multilayer": 160}


def _self_test(arch: str, flags: list[str]) -> subprocess.CompletedProcess[str]:
    width = ["--accumulatorSize", str(WIDTHS[arch])] if WIDTHS[arch] else []
    command = [sys.executable, "-m", "cudatrainer", "selfTest", "--arch", arch, *width, *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> None:
    """The arguments go to each selfTest."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        tests = [pool.submit(_self_test, arch, sys.argv[1:]) for arch in WIDTHS]
        for test in as_completed(tests):
            print(test.result().stdout, flush=True)
    sys.exit(any(test.result().returncode for test in tests))


if __name__ == "__main__":
    main()
