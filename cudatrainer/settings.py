"""Every setting of a run, defined once. The flags, the YAML keys and their checks all come from here."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.initialization import initial_deviations
from cudatrainer.nets.presets import DEFAULT_PRESET, PRESETS, architecture_spelled, spelling, spelling_of
from cudatrainer.support import values
from cudatrainer.support.values import count, integer, number
from kernels.limits import MAX_VARIANTS, MAX_WIDTH, WIDTH_MULTIPLE


class Kind(Enum):
    RECIPE = "recipe: shapes the net or the .tsv tables, and is kept in the checkpoint"
    START = "start: applied once in a run's life"
    PROCESS = "process: free to change whenever a run is continued"


class Option(NamedTuple):
    flag: str
    kind: Kind
    parse: values.Parser
    placeholder: str
    help: str


def _option(kind: Kind) -> Callable[..., Any]:
    def define(flag: str, default: object, parse: values.Parser, placeholder: str, help: str) -> Any:
        return field(default=default, metadata={"option": Option(flag, kind, parse, placeholder, help)})

    return define


recipe, start, process = _option(Kind.RECIPE), _option(Kind.START), _option(Kind.PROCESS)
FRACTION = number(0, 1)
BETA = number(0, 1, below=True)
DEVICE = values.matching(r"auto|cpu|cuda(:[0-9]{1,4})?", "auto, cpu, cuda or cuda:N")
THREADS = integer(1, 1024)
SWITCH = values.switch
PLY, PIECES, SCORE = integer(0, 10**6), integer(2, 32), integer(0, 32767)
TRAINING_FORMATS = "binpack", "bin", "viri", "bullet", "marlin", "caissa"
MAX_WEIGHTS = 64  # each path that has one is in memory with two chunks or so
FILTER_PRESETS = "caissa", "viriformat", "nnue-pytorch", "none"


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `trainCudaNetwork`. A bad value raises TrainerError.

    A resumed run takes the recipe settings that were not passed here from its checkpoint.
    """

    name: str | Path = process(
        "name", "eval", values.path, "DIR", "output folder; its last component prefixes the files")
    data: str | Path | Sequence[str | Path] = recipe(
        "data", ("data/trainingData",), values.paths, "PATH",
        "files or folders of Caissa's records, binpack, Stockfish's bin, viriformat, bulletformat or marlinformat")
    validation_data: str | Path | Sequence[str | Path] = recipe(
        "validationData", (), values.paths, "PATH", "held-out data; otherwise validation draws on --data")
    data_format: str | None = recipe(
        "dataFormat", None, values.word_of(TRAINING_FORMATS), "NAME",
        f"of files whose content does not tell it: {', '.join(TRAINING_FORMATS)}")
    data_weights: str | Sequence[float] = recipe(
        "dataWeights", (), values.several(number(0, 1e9, above=True)), "X,...",
        "each --data path's share of a batch; otherwise by size")
    score_scale: str | float | Sequence[str | float] = recipe(
        "scoreScale", (), values.several(values.scale_or_auto), "X|auto,...",
        "multiplies scores: one for all, or one for each path of --data and then of --validationData")
    net: str | Path | None = start(
        "net", None, values.path, "FILE", "start from a packed net, not from random weights")
    resume: str | Path | None = start(
        "resume", None, values.path, "FILE|auto|best", "continue from a checkpoint")
    restart_schedule: bool = start(
        "restartSchedule", False, SWITCH, "", "with --resume: keep weights and Adam state, begin a new run")
    revive_dead_neurons: bool = start(
        "reviveDeadNeurons", False, SWITCH, "", "redraw the dead neurons of L1 and L2 at the start")
    ft_init: float = start(
        "ftInit", 0.1, number(0, 6, above=True), "SD", "spread of the initial FT weights; other presets have their own")
    arch: str | Path | None = recipe(
        "arch", None, spelling, "NAME|FILE.yaml",
        f"{', '.join(PRESETS)} or a file; else the loaded net's, or {DEFAULT_PRESET.name}")
    accumulator_size: int | None = recipe(
        "accumulatorSize", None, integer(WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE), "N",
        "FT width; else the loaded net's, or the architecture's")
    lr: float = recipe(
        "LR", 1e-4, FRACTION, "RATE", "learning rate at the start of the cosine")
    end_lr: float = recipe(
        "endLR", 2.5e-6, FRACTION, "RATE", "learning rate at its end")
    training_length: float = recipe(
        "trainingLength", 150.0, number(0, 1e9, above=True), "N", "schedule length in billions of positions")
    start_lambda: float = recipe(
        "startLambda", 0.0, FRACTION, "X", "0 trains on results, 1 on scores")
    end_lambda: float = recipe(
        "endLambda", 0.0, FRACTION, "X", "lambda at the end of the schedule")
    seed: int = recipe(
        "seed", 12345, integer(0, 2**64 - 1), "N", "decides every random choice")
    bucket_leak: float = recipe(
        "bucketLeak", 0.0, FRACTION, "P", "chance to take the variant of one piece more or fewer")
    freeze_feature_transformer: bool = recipe(
        "freezeFeatureTransformer", False, SWITCH, "", "train only the layers after FT")
    frozen_variants: str | Sequence[int] = recipe(
        "frozenVariants", (), values.integers(0, MAX_VARIANTS - 1), "N,...|none",
        "with --freezeFeatureTransformer: leave these variants as they are, and skip their positions")
    factorizer: bool = recipe(
        "factorizer", True, values.on_or_off, "on|off", "off: its rows are not read, trained or packed")
    filters: str = recipe(
        "filters", "caissa", values.word_of(FILTER_PRESETS), "NAME",
        f"a preset for the next eleven options: {', '.join(FILTER_PRESETS)}")
    min_ply: int | None = recipe(
        "minPly", None, PLY, "N", "skip positions before this ply")
    max_ply: int | None = recipe(
        "maxPly", None, PLY, "N", "skip positions after this ply")
    min_pieces: int | None = recipe(
        "minPieces", None, PIECES, "N", "skip positions with fewer pieces")
    max_pieces: int | None = recipe(
        "maxPieces", None, PIECES, "N", "skip positions with more pieces")
    min_score: int | None = recipe(
        "minScore", None, SCORE, "N", "skip scores of a lower magnitude, in the file's own units")
    max_score: int | None = recipe(
        "maxScore", None, SCORE, "N", "skip scores of a higher magnitude, in the file's own units")
    skip_captures: bool | None = recipe(
        "skipCaptures", None, SWITCH, "", "skip positions whose move captures or promotes")
    skip_in_check: bool | None = recipe(
        "skipInCheck", None, SWITCH, "", "skip positions in check")
    wdl_skip: bool | None = recipe(
        "wdlSkip", None, SWITCH, "", "keep a position with the chance that nnue-pytorch's model gives its result")
    random_skip: float | None = recipe(
        "randomSkip", None, number(0, 1, below=True), "P", "skip this share at random")
    caissa_rules: bool | None = recipe(
        "caissaRules", None, SWITCH, "", "Caissa's own skip rules, by opening, clock, score and material")
    decisive_skip: bool = recipe(
        "decisiveSkip", False, SWITCH, "", "thin out high scores that agree with the result")
    piece_count_target: bool = recipe(
        "pieceCountTarget", False, SWITCH, "", "sample towards a fixed distribution of piece counts")
    hmc_skip_from_20: bool = recipe(
        "hmcSkipFrom20", False, SWITCH, "", "skip by halfmove clock only above 20")
    batch_size: int = recipe(
        "batchSize", 32768, count(1, 262144), "N", "positions a step")
    beta1: float = recipe(
        "beta1", 0.9, BETA, "X", "decay of Adam's first moment")
    beta2: float = recipe(
        "beta2", 0.999, BETA, "X", "decay of Adam's second moment")
    ft_decay: float = recipe(
        "ftDecay", 0.0025, FRACTION, "X", "weight decay of FT and its factorizer")
    positions_per_iteration: int = recipe(
        "positionsPerIteration", 2097152, count(), "N", "rounded to whole batches; takes K, M and B")
    validation_positions: int = recipe(
        "validationPositions", 262144, count(1, 2**24), "N", "size of the validation set")
    details_interval: int = recipe(
        "detailsInterval", 10**9, count(), "N", "positions between rows of the weights and test tables")
    best_by: str = recipe(
        "bestBy", "train_rmse", values.one_of(["train_rmse", "val_rmse"]), "COLUMN",
        "whose mean over an interval picks the best snapshot: train_rmse or val_rmse")
    iterations: int | None = process(
        "iterations", None, integer(0, values.MAX_COUNT), "N", "stop after N iterations of this process")
    stop_at: int | None = process(
        "stopAt", None, count(0), "POSITIONS", "stop once the run has trained this many positions")
    device: str = process(
        "device", "auto", DEVICE, "auto|cpu|cuda[:N]", "where to train")
    threads: int | None = process(
        "threads", None, THREADS, "N", "CPU threads; otherwise all cores")
    cuda_aware_mpi: bool = process(
        "cudaAwareMpi", False, SWITCH, "", "under mpiexec: exchange directly between the GPUs")
    checkpoint_interval: int = process(
        "checkpointInterval", 10**10, count(), "N", "positions between snapshots")
    save_every: float = process(
        "saveEvery", 30.0, number(0, 1e9), "MINUTES", "refresh the latest checkpoint this often")
    keep_checkpoints: int | None = process(
        "keepCheckpoints", None, integer(1, 10**9), "N", "keep only the last N snapshots; otherwise all")
    overwrite: bool = process(
        "overwrite", False, SWITCH, "", "replace a different run in the output folder")
    # fmt: on

    def __new__(cls, **given: object) -> Self:
        settings = super().__new__(cls)
        vars(settings)["_given"] = frozenset(given)
        return settings

    def __post_init__(self) -> None:
        for definition in fields(self):
            option, value = OPTIONS[definition.name], getattr(self, definition.name)
            if value is not None or definition.default is not None:
                try:
                    vars(self)[definition.name] = option.parse(value)
                except ValueError as error:
                    raise TrainerError(f"--{option.flag}: expected {error}, not {value!r}") from None
        if not self.data:
            raise TrainerError("--data: expected at least one folder")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """From values that are named as on the command line."""
        for flag in flags.keys() - NAMES.keys():
            close = difflib.get_close_matches(flag.lower(), [known.lower() for known in NAMES], 1)
            hint = "".join(f"; did you mean {known}?" for known in NAMES if [known.lower()] == close)
            raise TrainerError(f"unknown setting {flag!r}{hint}")
        return cls(**{NAMES[flag]: value for flag, value in flags.items()})

    def given(self) -> dict[str, Any]:
        """The settings that were passed, as opposed to defaults."""
        return {name: getattr(self, name) for name in OPTIONS if name in vars(self)["_given"]}

    def changed(self, **changes: Any) -> Self:
        return type(self)(**self.given() | changes)

    @property
    def batches_per_iteration(self) -> int:
        return max(1, (self.positions_per_iteration + self.batch_size // 2) // self.batch_size)

    @property
    def iteration_size(self) -> int:
        return self.batches_per_iteration * self.batch_size


OPTIONS: dict[str, Option] = {definition.name: definition.metadata["option"] for definition in fields(Settings)}
NAMES = {option.flag: name for name, option in OPTIONS.items()}
# From `filters` to the last skip rule: the options that decide which positions are trained and validated on.
FILTER_OPTIONS = list(OPTIONS)[list(OPTIONS).index("filters") : list(OPTIONS).index("hmc_skip_from_20") + 1]
FILTER_FLAGS = [OPTIONS[name].flag for name in FILTER_OPTIONS]


def asked_architecture(settings: Settings) -> Architecture | None:
    return architecture_spelled(str(settings.arch)) if settings.arch else None


def with_architecture(settings: Settings, architecture: Architecture) -> Settings:
    return settings.changed(arch=spelling_of(architecture), accumulator_size=architecture.width)


def for_random_weights(settings: Settings) -> Settings:
    """With all filled in that the architecture decides."""
    architecture = architecture_of(settings)
    ft_init = settings.given().get("ft_init", initial_deviations(architecture)[0])
    return with_architecture(settings, architecture).changed(ft_init=ft_init)


def architecture_of(settings: Settings) -> Architecture:
    """A loaded net must have filled in `arch` and `accumulator_size` by now."""
    preset = asked_architecture(settings) or DEFAULT_PRESET
    return preset.with_width(settings.accumulator_size).with_factorizer(settings.factorizer)


def frozen_variants_of(settings: Settings) -> tuple[int, ...]:
    """The field's type is wider, since it takes text too."""
    return cast(tuple[int, ...], settings.frozen_variants)


def data_weights_of(settings: Settings) -> tuple[float, ...]:
    weights, count = cast(tuple[float, ...], settings.data_weights), len(values.paths(settings.data))
    if weights and len(weights) != count:
        raise TrainerError(f"--dataWeights: expected one for each of the {count} paths of --data, not {len(weights)}")
    if len(weights) > MAX_WEIGHTS:
        raise TrainerError(f"--dataWeights: at most {MAX_WEIGHTS} paths can have weights; put their files in folders")
    return weights


def score_scales_of(settings: Settings) -> tuple[tuple[float | str, ...], tuple[float | str, ...]]:
    """One for each path of the training data, and one for each of the validation data."""
    scales, count = cast(tuple[float | str, ...], settings.score_scale) or (1.0,), len(values.paths(settings.data))
    total = count + len(values.paths(settings.validation_data))
    if len(scales) not in (1, total):
        raise TrainerError(
            f"--scoreScale: expected one for all data, or one for each of the {total} paths of --data and "
            f"--validationData; not {len(scales)}"
        )
    scales *= total // len(scales)
    return scales[:count], scales[count:]
