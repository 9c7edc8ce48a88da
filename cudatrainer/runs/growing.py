"""The first weights of a run that begins from a net or a checkpoint, which may be of a smaller architecture."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cudatrainer.errors import TrainerError
from cudatrainer.formats import net_files
from cudatrainer.formats.exchange import is_as_asked
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.growth import Growth
from cudatrainer.nets.model import Model, unpack
from cudatrainer.nets.new_parts import grown
from cudatrainer.nets.presets import PRESETS, architecture_spelled, differing_keys
from cudatrainer.nets.unit_places import Misfit
from cudatrainer.runs.console import Console
from cudatrainer.runs.loading import FoundNet, find_net, layout_at, load_checkpoint, require_agreement
from cudatrainer.runs.neighbours import checkpoint_beside
from cudatrainer.runs.probes import LEAST_AGREEMENT, material_agreement
from cudatrainer.runs.settling import state_beside
from cudatrainer.runs.state import RunState
from cudatrainer.settings import Settings, asked_architecture
from cudatrainer.support.log import log
from cudatrainer.support.text import flowed


def width_in_file(settings: Settings) -> int | None:
    """A preset stands for its network at any width."""
    return architecture_spelled(str(settings.arch)).width if settings.arch and settings.arch not in PRESETS else None


def stated_width(state: RunState | None, trained: Architecture) -> int:
    """What the architecture said when its run began, whatever --accumulatorSize has made of that."""
    stated = asked_architecture(state.recorded_settings()) if state and state.terms else None
    return (stated or trained).width


def larger_of(asked: Settings, old: Architecture, old_file_width: int) -> Architecture:
    """What a command makes of `old`. The width in its architecture file counts only if it is not the old one's."""
    new, in_file = asked_architecture(asked), width_in_file(asked)
    if not new or is_as_asked(new, old):
        new = old
    is_on = old.topology.ft.is_factorized if old.pieces.factorizer else asked.factorizer
    width = asked.accumulator_size or (in_file if in_file != old_file_width else None) or old.width
    return new.with_width(width).with_factorizer(is_on)


def growth_of(old: Architecture, new: Architecture, source: object) -> Growth:
    try:
        return Growth(old, new)
    except Misfit as misfit:
        raise TrainerError(f"{source}: {old.name} cannot grow into {new.name}: {misfit}") from None


def as_asked(model: Model, asked: Settings, old_file_width: int, source: object, console: Console) -> Model:
    old, new = model.architecture, larger_of(asked, model.architecture, old_file_width)
    if not asked.accumulator_size and (in_file := width_in_file(asked)) and in_file > new.width:
        console.say(f"The net keeps its width of {new.width}; --accumulatorSize {in_file} would widen it")
    if new == old:
        return model
    growth = growth_of(old, new, source)
    keys = ["width"] * (old.width != new.width) + differing_keys(old, new)
    changes = list(growth.changes_of_evals())
    console.say(f"Growing from {old}{'' if changes else ', with the same evals'}")
    console.say(flowed("  What differs: ", keys))
    if changes:
        log.warning(f"{source}: its evals cannot be kept, since {', and '.join(changes)}; the run starts near them")
    return grown(model, growth, asked.seed)


def _found(path: Path, asked: Architecture | None) -> FoundNet:
    """A file that does not fit `asked` may still tell its own architecture."""
    try:
        return find_net(path, asked)
    except TrainerError as error:
        with suppress(TrainerError):
            return find_net(path)
        hint = ". If it is of a smaller architecture than --arch, give that as --netArch" * (asked is not None)
        raise TrainerError(f"{error}{hint * ('another network' in str(error))}") from None


def _packed_start(path: Path, asked: Settings, told: Architecture | None, console: Console) -> Model:
    guess = told or asked_architecture(asked)
    net, witness = found = find_net(path, told) if told else _found(path, guess)
    require_agreement(path, found, told, "--netArch")
    is_guessed = not witness and not net_files.is_told_by_header(net.architecture)
    if is_guessed and (agreement := material_agreement(net)) < LEAST_AGREEMENT:
        log.warning(
            f"{path} does not value material: it favours the side that is a piece ahead in {agreement:.0%} of such "
            f"positions. Unless it is untrained, its --{'netArch' if told else 'arch'} may be wrong, for example in "
            "L1's order"
        )
    model = unpack(replace(net, architecture=net.architecture.with_factorizer(asked.factorizer)))
    state = state_beside(path) if witness == checkpoint_beside(path) else None
    old_file_width = guess.width if guess and (told or is_guessed) else stated_width(state, net.architecture)
    return as_asked(model, asked, old_file_width, f"{path} (as {witness.name} shows it)" if witness else path, console)


def start_model(asked: Settings, console: Console) -> Model:
    """From the file of --net, with the Adam state at zero."""
    path, told = Path(str(asked.net)), architecture_spelled(str(asked.net_arch)) if asked.net_arch else None
    if path.is_dir():
        raise TrainerError(f"--net {path}: it is a folder; convertCheckpoint imports bullet's optimiser_state")
    if layout_at(path, told or asked_architecture(asked)) == "pnn":
        return _packed_start(path, asked, told, console)
    checkpoint = load_checkpoint(path, told or asked_architecture(asked))
    old, state = checkpoint.model.architecture, checkpoint.run and RunState.from_trailer(path, checkpoint.run)
    if larger_of(asked, old, old_file_width := stated_width(state or None, old)) == old:
        raise TrainerError(
            f"--net {path}: it is a checkpoint, not a packed net, and nothing is to grow. Continue its run with "
            "--resume, or begin a new one from it with --resume and --restartSchedule"
        )
    return as_asked(Model.untrained(old, checkpoint.model.weights), asked, old_file_width, path, console)
