"""A prompt for trying nets."""

import cmd
import os
import sys
from contextlib import suppress
from pathlib import Path

from cudatrainer.board.fen import parse_fens
from cudatrainer.dataset.features import make_examples
from cudatrainer.device.base import Device
from cudatrainer.errors import TrainerError
from cudatrainer.formats.exchange import read_packed
from cudatrainer.nets.evals import eval_of
from cudatrainer.runs.catalogue import architecture_beside, list_models, model_files, preferred
from cudatrainer.runs.tables import TEST_FENS
from cudatrainer.training.scoring import Evaluator

HELP = """\
FEN          print its eval under the active net, for the side to move
/test        print the evals of the test positions
/bin         list the folder's nets and checkpoints, and choose one
/bin N|FILE  switch to that one
/bin auto    switch to the highest snapshot, else the best, else the latest, else the newest
/help        this text
/quit        leave"""
COMMANDS = ("/bin", "/help", "/quit", "/test")


class Shell(cmd.Cmd):
    def __init__(self, folder: Path, device: Device) -> None:
        super().__init__()
        self._folder, self._device = folder, device
        self._active: tuple[Path, Evaluator] | None = None
        self._listed: list[Path] = []  # as last shown: a running trainer may add files meanwhile
        self.use_rawinput = sys.stdin.isatty()
        self.prompt = "> " if self.use_rawinput else ""

    def run(self) -> None:
        model_files(self._folder)  # a missing folder is an error; an empty one or a bad net is not
        self.onecmd("/bin auto")
        if not self.use_rawinput:
            for line in sys.stdin:
                if self.onecmd(line):
                    break
            return
        import readline

        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        history = Path(state, "cudatrainer", "shell-history")
        readline.set_completer_delims(" ")
        readline.set_history_length(1000)
        with suppress(OSError):
            readline.read_history_file(history)
        while True:
            try:
                self.cmdloop("Type a FEN, or /help")
                break
            except KeyboardInterrupt:
                print()
        with suppress(OSError):
            history.parent.mkdir(parents=True, exist_ok=True)
            readline.write_history_file(history)

    def completenames(self, text: str, *_: object) -> list[str]:
        return [command for command in COMMANDS if command.startswith(text)]

    def completedefault(self, *context: object) -> list[str]:
        text, line = map(str, context[:2])
        names = ["auto", *(path.name for path in model_files(self._folder))]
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
                self._evaluate(TEST_FENS, show_fens=True)
            elif command == "/bin":
                self._switch(argument.strip() or self._ask())
            elif command.startswith("/"):
                raise TrainerError(f"unknown command {command}; /help lists them")
            elif line:
                self._evaluate([line], show_fens=False)
        except TrainerError as error:
            print(f"error: {error}", file=sys.stderr)
        sys.stdout.flush()
        return False

    def _evaluate(self, fens: list[str], show_fens: bool) -> None:
        records = parse_fens(fens)
        if not self._active:
            raise TrainerError("no net is active; choose one with /bin")
        path, evaluator = self._active
        raw = evaluator.raw_outputs(make_examples(records, evaluator.architecture))
        for fen, value in zip(fens, eval_of(raw, evaluator.architecture), strict=True):
            print(f"{value:6}  {fen}" if show_fens else f"eval {value} ({path.name})")

    def _ask(self) -> str:
        entries = list_models(self._folder)
        self._listed = [entry.path for entry in entries]
        if not self._listed:
            raise TrainerError(f"{self._folder}: no .pnn or .ckpt files")
        width = max(len(path.name) for path in self._listed)
        for number, (path, positions, metric) in enumerate(entries, 1):
            is_active = self._active is not None and path.resolve() == self._active[0].resolve()
            amount = "" if positions is None else f"{positions:,} positions"
            print(f"{'*' if is_active else ' '}{number:3}  {path.name:{width}}  {amount:>25}  {metric}".rstrip())
        try:
            return input("Number (0 cancels): " if self.use_rawinput else "Number (0 cancels):\n").strip() or "0"
        except EOFError:
            return "0"

    def _switch(self, choice: str) -> None:
        listed, self._listed = self._listed or model_files(self._folder), []
        if choice == "0":
            return
        if choice.isdecimal():
            if len(choice) > 9 or not 0 < int(choice) <= len(listed):
                raise TrainerError(f"there is no number {choice}; the list has {len(listed)}")
            path = listed[int(choice) - 1]
        elif choice == "auto":
            path = preferred(self._folder)
        else:
            path = self._folder / choice if os.path.exists(self._folder / choice) else Path(os.path.expanduser(choice))
        self._active = path, Evaluator(self._device, read_packed(path, architecture_beside(path)))
        print(f"Active net: {path}")
