"""Holds an engine that was built with a net against evalNet, on the golden positions.

    python -m tests.engines.built_engines ENGINE NET            writes the formula net, to build the engine with
    python -m tests.engines.built_engines ENGINE NET PROGRAM    prints the program's evals as a golden table

Clover and Hobbes scale their evals by the material, which must be taken out of their source. Renegade needs
-DRENEGADE_DATAGEN for the same.
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

from cudatrainer.formats.net_files import write_net
from tests.engines.formula_nets import FILES, formula_net
from tests.support import eval_net

NUMBER = r"(-?\d+)"
ASKING = {  # the command, and what its answer looks like
    "halogen": ("eval", f"Eval: {NUMBER}"),
    "integral": ("eval", f"info cp {NUMBER}"),
    "pawnocchio": ("nneval", f"^raw eval: {NUMBER}"),
    "renegade": ("eval", f"{NUMBER} internal units"),
    "stormphrax": ("raweval", f"^{NUMBER}$"),
    "tarnished": ("eval", f"Raw: {NUMBER}"),
    "viridithas": ("raweval", f"^{NUMBER}$"),
}


def evals_of(engine, program, fens):
    command, answer = ASKING.get(engine, ("eval", f"^{NUMBER}$"))
    lines = "".join(f"position fen {fen}\n{command}\n" for fen in fens)
    finished = subprocess.run([program], input=f"uci\n{lines}quit\n", text=True, capture_output=True, timeout=120)
    return list(map(int, re.findall(answer, finished.stdout, re.MULTILINE)))


def main(engine, net, program=None):
    if program is None:
        return write_net(Path(net), formula_net(engine))
    ours, content = eval_net(net, "--arch", FILES[engine]), Path(net).read_bytes()
    theirs = evals_of(engine, program, [row["fen"] for row in ours])
    commit = re.search(r"commit (\w+)", FILES[engine].read_text())
    print(f"# {engine} {commit[1]}: the engine's own raw eval for the side to move, with the formula net")
    print(f"# file: {len(content)} bytes, SHA-256 {hashlib.sha256(content).hexdigest()}\nfen\teval")
    for row, value in zip(ours, theirs, strict=True):
        print(row["fen"], value, sep="\t")
    misses = [abs(int(row["eval"]) - value) for row, value in zip(ours, theirs, strict=True)]
    spread = f"{min(theirs)} to {max(theirs)}"
    print(f"{engine}: {misses.count(0)} of {len(misses)} equal, worst {max(misses)}; evals {spread}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
