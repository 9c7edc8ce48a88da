"""What ptxas has made of a kernel: its use of an SM, and the length of its innermost loops."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from cudatrainer.device import cuda_compiler
from cudatrainer.device.cuda_compiler import Capability
from kernels.cuda.kernel import WARP, Kernel
from kernels.spec import ceil_div

REGISTERS, REGISTER_UNIT = 65536, 256


class Limits(NamedTuple):
    """What one SM can hold."""

    warps: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int  # of them, for each block


SMS = {(8, 6): Limits(48, 16, 100 * 1024, 1024), (9, 0): Limits(64, 32, 228 * 1024, 1024)}


def resources(kernel: Kernel, capability: Capability) -> dict[str, int]:
    """From ptxas's report on the cubin."""
    report, limits, warps = cuda_compiler.build(kernel, capability).report, SMS[capability], kernel.threads // WARP
    registers = int(re.findall(r"used (\d+) registers", report)[-1])
    # From sm_90 on, the reported size includes what the system reserves.
    shared = max(int(re.findall(r"(\d+) bytes smem", report)[-1]) - limits.reserved_bytes * (capability >= (9, 0)), 0)
    by_registers = REGISTERS // (ceil_div(registers * WARP, REGISTER_UNIT) * REGISTER_UNIT) // 4 * 4
    by_shared = limits.shared_bytes // (128 * ceil_div(shared + limits.reserved_bytes, 128))
    blocks = min(limits.blocks, min(limits.warps, by_registers) // warps, by_shared)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))
    return {"registers": registers, "spilled_bytes": spilled, "shared_bytes": shared, "resident_warps": blocks * warps}


def innermost_loops(kernel: Kernel, capability: Capability, disassembler: str) -> list[list[str]]:
    """The SASS instructions of each loop that has no branch within it."""
    with tempfile.TemporaryDirectory() as scratch:
        (cubin := Path(scratch, "kernel.cubin")).write_bytes(cuda_compiler.build(kernel, capability).cubin)
        listing = subprocess.run([disassembler, "-c", cubin], capture_output=True, text=True, check=True).stdout
    loops = []
    for label, block in re.findall(r"^(\.L_x_\d+):\n(.*?BRA[^\n]*)", listing, re.MULTILINE | re.DOTALL):
        # The match may start at an earlier label, from which the code only falls into the loop.
        *_, last_label, body = ["", label, *re.split(r"^(\.L_x_\d+):\n", block, flags=re.MULTILINE)]
        if f"({last_label})" in body:
            loops.append(re.findall(r"\*/\s+(.*?) ?;", body))
    return loops
