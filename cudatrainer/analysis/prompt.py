"""A prompt for trying nets."""

import cmd
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cudatrainer.analysis.choices import best_net, nets_within, usual_net
from cudatrainer.board.fen import parse_fens
from cudatrainer.device.base import Device
from cudatrainer.errors import TrainerError
from cudatrainer.runs.loading import load_packed
from cudatrainer.runs.saved_nets import describe
from cudatrainer.runs.tables import TEST_FENS, TEST_LABELS
from cudatrainer.support.platforms import line_editor
from cudatrainer.training.scoring import Evaluator

HELP = """\
FEN          print its eval under the active net, for the side to move
startpos     the same for the start; `position fen FEN` works too
/test        print the evals of the test positions
/bin         list the folder's nets and checkpoints, and choose one
/bin N|FILE  switch to that one
/bin best    switch to the run's best net, or to the best of a folder of runs
/bin auto    switch to the highest snapshot, else the best, else the latest
/help        this text
/quit        leave"""
COMMANDS = ("/bin", "/help", "/quit", "/test")
START = "rnbqkbnr/pppppppp/8/8/8/8/PPPPPPPP/RNBQKBNR w KQkq - 0 1"


def _fen_in(line: str) -> str:
    """The line is a FEN, or the command that gives an engine a position."""
    setup, *moves = re.split(r"\s+moves\b", re.sub(r"^(position\s+)?(fen\s+)?", "", line), maxsplit=1)
    fen = START if setup == "startpos" else setup
    if not "".join(moves).strip():
        return fen
    try:
        import chess

        board = chess.Board(fen)
        for move in moves[0].split():
            board.push_uci(move)
    except ImportError:
        raise TrainerError("moves need python-chess; install the extra cudatrainer[pgn]") from None
    except ValueError as error:
        raise TrainerError(str(error)) from None
    return board.fen()


@contextmanager
def _with_history() -> Iterator[None]:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    history = Path(state, "cudatrainer", "shell-history")
    if readline := line_editor():
        readline.set_completer_delims(" ")
        readline.set_history_length(1000)
        with suppress(OSError):
            readline.read_history_file(history)
    yield
    if readline:
        with suppress(OSError):
            history.parent.mkdir(parents=True, exist_ok=True)
            readline.write_history_file(history)


class Shell(cmd.Cmd):
    def __init__(self, folder: Path, device: Device) -> None:
        super().__init__()
        self._folder, self._device = folder, device
        self._active: tuple[Path, Evaluator] | None = None
        self._listed: list[Path] = []  # as last shown: a running trainer may add files meanwhile
        self.use_rawinput = sys.stdin.isatty()
        self.prompt = "> " if self.use_rawinput else ""

    def run(self) -> None:
        nets_within(self._folder)  # a missing folder is an error; an empty one or a bad net is not
        self.onecmd("/bin auto")
        if not self.use_rawinput:
            for line in sys.stdin:
                if self.onecmd(line):
                    break
            return
        with _with_history():
            while True:
                try:
                    return self.cmdloop("Type a FEN, or /help")
                except KeyboardInterrupt:
                    print()

    def completenames(self, text: str, *_: object) -> list[str]:
        return [command for command in COMMANDS if command.startswith(text)]

    def completedefault(self, *context: object) -> list[str]:
        text, line = map(str, context[:2])
        names = ["auto", "best", *map(self._name_of, nets_within(self._folder))]
        return [name for name in names if name.startswith(text)] if line.startswith("/bin") else []

    def onecmd(self, line: str) -> bool:
        """Returns whether to leave."""
        line = line.removeprefix("\ufeff").strip()
        command, _, argument = line.partition(" ")
        try:
            if "\0" in line:
                raise TrainerError("the line holds a NUL byte")
            if command in ("/quit", "/exit", "EOF"):
                return True
            if command == "/help":
                print(HELP)
            elif command == "/test":
                for value, label, fen in zip(self._evaluate(TEST_FENS), TEST_LABELS, TEST_FENS, strict=True):
                    print(f"{value:6}  {label:10}  {' '.join(fen.split()[:2])}")
            elif command == "/bin":
                self._switch(argument.strip() or self._ask())
            elif command.startswith("/"):
                raise TrainerError(f"unknown command {command}; /help lists them")
            elif line:
                print(f"eval {self._evaluate([_fen_in(line)])[0]} ({self._active and self._active[0].name})")
        except TrainerError as error:
            print(f"error: {error}", file=sys.stderr)
        sys.stdout.flush()
        return False

    def _evaluate(self, fens: list[str]) -> list[int]:
        records = parse_fens(fens)
        if not self._active:
            raise TrainerError("no net is active; choose one with /bin")
        return self._active[1].evals(records)

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self._folder))

    def _ask(self) -> str:
        self._listed = nets_within(self._folder)
        if not self._listed:
            raise TrainerError(f"{self._folder}: no .pnn, .nnue or .ckpt files")
        # A run's files begin with its folder's name, but the stages of all runs are named alike.
        are_distinct = len({path.name for path in self._listed}) == len(self._listed)
        names = [path.name if are_distinct else self._name_of(path) for path in self._listed]
        width = max(map(len, names))
        for number, (path, positions, metric) in enumerate(map(describe, self._listed), 1):
            is_active = self._active is not None and path.resolve() == self._active[0].resolve()
            amount = "" if positions is None else f"{positions:,} positions"
            mark = "*" if is_active else " "
            print(f"{mark}{number:3}  {names[number - 1]:{width}}  {amount:>25}  {metric}".rstrip())
        try:
            return input("Number (0 cancels): " if self.use_rawinput else "Number (0 cancels):\n").strip() or "0"
        except EOFError:
            return "0"

    def _switch(self, choice: str) -> None:
        listed, self._listed = self._listed or nets_within(self._folder), []
        if choice == "0":
            return
        if choice.isdecimal():
            if len(choice) > 9 or not 0 < int(choice) <= len(listed):
                raise TrainerError(f"there is no number {choice}; the list has {len(listed)}")
            path = listed[int(choice) - 1]
        elif choice in ("auto", "best"):
            path = (usual_net if choice == "auto" else best_net)(self._folder)
        else:
            path = self._folder / choice if os.path.exists(self._folder / choice) else Path(os.path.expanduser(choice))
        self._active = path, Evaluator(self._device, load_packed(path))
        print(f"Active net: {path}")
