"""Every setting of a run, defined once. The flags, the YAML keys and their checks all come from here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from cudatrainer.errors import TrainerError
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.initialization import initial_deviations
from cudatrainer.nets.presets import (
    DEFAULT_PRESET,
    PRESETS,
    architecture_spelled,
    spelling,
    spelling_of,
    with_added_factorizer,
)
from cudatrainer.support import values
from cudatrainer.support.config import STAGES, Flags, flags_in
from cudatrainer.support.path_arguments import path_argument
from cudatrainer.support.text import suggestion
from cudatrainer.support.values import by_name, count, integer, number
from cudatrainer.support.yaml_text import read_yaml
from kernels.limits import MAX_OUTPUT_BUCKETS, MAX_WIDTH, WIDTH_MULTIPLE


class Kind(Enum):
    RECIPE = auto()  # shapes the net or the .tsv tables, and is kept in the checkpoint
    START = auto()  # applied once in a run's life
    PROCESS = auto()  # free to change whenever a run is continued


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


of_the_recipe, start, process = _option(Kind.RECIPE), _option(Kind.START), _option(Kind.PROCESS)
FRACTION = number(0, 1)
BETA = number(0, 1, below=True)
DEVICE = values.matching(r"auto|cpu|cuda(:[0-9]{1,4})?", "auto, cpu, cuda or cuda:N")
THREADS = integer(1, 1024)
SWITCH = values.switch
PLY, PIECES, SCORE = integer(0, 10**6), integer(2, 32), integer(0, 32767)
TRAINING_FORMATS = "binpack", "bin", "viri", "bullet", "marlin", "caissa"
MAX_WEIGHTS = 64  # each path that has one is in memory with two chunks or so
FILTER_PRESETS = "caissa", "viriformat", "nnue-pytorch", "none"
LR_SCHEDULES = "cosine", "linear", "exponential", "step", "constant"
OPTIMIZERS = "adamw", "bullet-adamw", "ranger"
SEED = integer(0, 2**64 - 1)
RECIPES = CAISSA, _, NNUE_PYTORCH, AUTO = "caissa", "bullet", "nnue-pytorch", "auto"
# A stage has these besides the recipe and the start options.
STAGE_KEYS = {"name": values.matching(r"\w[\w.-]{0,63}", "a folder's name, of letters, digits, ., _ and -")}
STAGE_KEYS["startFrom"] = values.word_of(["checkpoint", "net"])
UNIFORM, WDL = "uniform", "wdl"
RANDOM_START = "init", "ft_init", "factorizer_init", "threat_init"
FIRST_STAGE_ONLY = "net", "net_arch", "resume", "restart_schedule", *RANDOM_START
# A value of each of these goes with the values that those others had when it was given.
GOVERNORS = {
    "stop_at": ("training_length",),
    **dict.fromkeys(("lr_step", "lr_gamma", "end_lr"), ("lr_schedule", "recipe")),
    **dict.fromkeys(RANDOM_START, ("net", "arch")),
    "win_curve": ("loss", "recipe"),
    "lambda_fade": ("start_lambda", "end_lambda", "recipe"),
    "sparsity_penalty": ("freeze_feature_transformer", "frozen_tensors"),
    "ft_decay": ("tensor_decays", "recipe"),
}


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `trainCudaNetwork`. A bad value raises TrainerError.

    A resumed run takes the recipe settings that were not passed here from its checkpoint.
    """

    name: str | Path = process(
        "name", "eval", values.path, "DIR", "output folder; its last component prefixes the files")
    data: str | Path | Sequence[str | Path] = of_the_recipe(
        "data", ("data/trainingData",), values.paths, "PATH",
        "files or folders of Caissa's records, binpack, Stockfish's bin, viriformat, bulletformat or marlinformat")
    validation_data: str | Path | Sequence[str | Path] = of_the_recipe(
        "validationData", (), values.paths, "PATH",
        "held-out data; else the folder named validation in --data, or a part of --data that is not trained on")
    recipe: str | None = of_the_recipe(
        "recipe", None, values.word_of(RECIPES), "NAME",
        "chooses the defaults: auto fits them to the net and the data; bullet and nnue-pytorch are those trainers'; "
        "caissa has the ones shown here. Else caissa for Caissa's presets and under --config, and auto for the rest")
    data_format: str | None = of_the_recipe(
        "dataFormat", None, values.word_of(TRAINING_FORMATS), "NAME",
        f"of files whose content does not tell it: {', '.join(TRAINING_FORMATS)}")
    data_weights: str | Sequence[float] = of_the_recipe(
        "dataWeights", (), values.several(number(0, 1e9, above=True)), "X,...",
        "each --data path's share of a batch; otherwise by size")
    score_scale: str | float | Sequence[str | float] = of_the_recipe(
        "scoreScale", (), values.several(values.score_scale), "X|auto|stockfish,...",
        "multiplies scores: one for all, or one for each path of --data and then of --validationData. auto is fitted "
        "to the results, and stockfish too, unless the data is Stockfish's")
    net: str | Path | None = start(
        "net", None, values.path, "FILE", "start from a packed net, which may grow to --arch, not from random weights")
    net_arch: str | Path | None = start(
        "netArch", None, spelling, "NAME|FILE.yaml", "that of --net, if it is not --arch and no file tells it")
    resume: str | Path | None = start(
        "resume", None, values.path, "FILE|auto|best", "continue from a checkpoint")
    restart_schedule: bool = start(
        "restartSchedule", False, SWITCH, "", "with --resume: keep weights, Adam state and recipe; begin a new run")
    revive_dead_neurons: bool = start(
        "reviveDeadNeurons", False, SWITCH, "", "redraw the dead neurons of L1 and L2 at the start")
    init: str = start(
        "init", "normal", values.word_of(["normal", UNIFORM]), "NAME",
        "how random weights are drawn: normal, or uniform, which is nnue-pytorch's start")
    ft_init: float = start(
        "ftInit", 0.1, number(0, 6), "SD", "spread of the initial FT weights; other presets have their own")
    factorizer_init: float = start(
        "factorizerInit", 0.0, number(0, 6), "SD", "spread of the initial factorizer; a net without one gets one")
    threat_init: float | None = start(
        "threatInit", None, number(0, 6), "SD", "spread of the initial TI and PP weights; else the architecture's")
    arch: str | Path | None = of_the_recipe(
        "arch", None, spelling, "NAME|FILE.yaml",
        f"{', '.join(PRESETS)} or a file; else the loaded net's, or {DEFAULT_PRESET.name}")
    accumulator_size: int | None = of_the_recipe(
        "accumulatorSize", None, integer(WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE), "N",
        "FT width, to which a loaded net grows; else that net's, or the architecture's")
    lr: float = of_the_recipe(
        "LR", 1e-4, FRACTION, "RATE", "learning rate at the start of the schedule")
    end_lr: float = of_the_recipe(
        "endLR", 2.5e-6, FRACTION, "RATE", "learning rate at its end")
    lr_schedule: str = of_the_recipe(
        "lrSchedule", "cosine", values.word_of(LR_SCHEDULES), "NAME", ", ".join(LR_SCHEDULES))
    lr_step: int | None = of_the_recipe(
        "lrStep", None, count(), "POSITIONS", "between the drops of the step schedule")
    lr_gamma: float = of_the_recipe(
        "lrGamma", 0.1, number(0, 1, above=True), "X", "what each of those drops multiplies the rate by")
    warmup_iterations: int | None = of_the_recipe(
        "warmupIterations", None, integer(0, 10**9), "N",
        "of a rising rate; else 0 from random weights, and from a net 50, or a tenth of a short run")
    training_length: float | str = of_the_recipe(
        "trainingLength", 150.0, values.billions_or_count, "N", "of the schedules: in billions, or as 500K or 2M")
    start_lambda: float = of_the_recipe(
        "startLambda", 0.0, FRACTION, "X",
        "the weight of the score at the start, which is 1 - wdl; see also --lambdaFade")
    end_lambda: float = of_the_recipe(
        "endLambda", 0.0, FRACTION, "X", "that weight at the end of the schedule")
    lambda_fade: float = of_the_recipe(
        "lambdaFade", 120.0, number(0, 1e6), "MOVES",
        "the score's weight is multiplied by exp(-move / MOVES); 0 turns that off")
    loss: str = of_the_recipe(
        "loss", "sigmoid", values.word_of(["sigmoid", "nnue-pytorch"]), "NAME",
        "how an eval becomes an expected score: sigmoid, or nnue-pytorch")
    loss_power: float | None = of_the_recipe(
        "lossPower", None, number(1, 4), "P", "of the error; else 2, or 2.5 under nnue-pytorch's loss")
    win_curve: str | Sequence[float] = of_the_recipe(
        "winCurve", (270.0, 340.0, 380.0), values.several(number(0, 1e4)), "OFFSET,EVAL,SCORE",
        "of nnue-pytorch's loss, in the scores' units: its offset, and its spreads for evals and for scores")
    sparsity_penalty: float | None = of_the_recipe(
        "sparsityPenalty", None, FRACTION, "X",
        "adds X times the mean of L1's inputs to the loss, so that more of them are 0; bullet's example has 0.005")
    seed: int = of_the_recipe(
        "seed", 12345, SEED, "N", "decides every random choice")
    validation_seed: int | None = of_the_recipe(
        "validationSeed", None, SEED, "N", "decides which held-out positions are scored; else 12345")
    bucket_leak: float = of_the_recipe(
        "bucketLeak", 0.0, FRACTION, "P", "chance to take the output bucket of one piece more or fewer")
    freeze_feature_transformer: bool = of_the_recipe(
        "freezeFeatureTransformer", False, SWITCH, "", "train only the layers after FT")
    frozen_tensors: str | Sequence[str] = of_the_recipe(
        "frozenTensors", (), by_name(None, "FT,L1.biases"), "NAME,...|none",
        "leave these tensors or layers as they are")
    frozen_variants: str | Sequence[int] = of_the_recipe(
        "frozenVariants", (), values.integers(0, MAX_OUTPUT_BUCKETS - 1), "N,...|none",
        "with --freezeFeatureTransformer: leave these output buckets as they are, and skip their positions")
    factorizer: bool = of_the_recipe(
        "factorizer", True, values.on_or_off, "on|off", "off: its rows are not read, trained or packed")
    rounded: bool | None = of_the_recipe(
        "rounded", None, values.on_or_off, "on|off",
        "whether the passes see the weights as the engine will, which is faster; else as the architecture says")
    filters: str = of_the_recipe(
        "filters", "caissa", values.word_of(FILTER_PRESETS), "NAME",
        f"a preset for the next eleven options: {', '.join(FILTER_PRESETS)}")
    min_ply: int | None = of_the_recipe(
        "minPly", None, PLY, "N", "skip positions before this ply")
    max_ply: int | None = of_the_recipe(
        "maxPly", None, PLY, "N", "skip positions after this ply")
    min_pieces: int | None = of_the_recipe(
        "minPieces", None, PIECES, "N", "skip positions with fewer pieces")
    max_pieces: int | None = of_the_recipe(
        "maxPieces", None, PIECES, "N", "skip positions with more pieces")
    min_score: int | None = of_the_recipe(
        "minScore", None, SCORE, "N", "skip scores of a lower magnitude, in the file's own units")
    max_score: int | None = of_the_recipe(
        "maxScore", None, SCORE, "N", "skip scores of a higher magnitude, in the file's own units")
    skip_captures: bool | None = of_the_recipe(
        "skipCaptures", None, SWITCH, "", "skip positions whose move captures or promotes")
    skip_in_check: bool | None = of_the_recipe(
        "skipInCheck", None, SWITCH, "", "skip positions in check")
    wdl_skip: bool | None = of_the_recipe(
        "wdlSkip", None, SWITCH, "", "keep a position with the chance that nnue-pytorch's model gives its result")
    random_skip: float | None = of_the_recipe(
        "randomSkip", None, number(0, 1, below=True), "P", "skip this share at random")
    caissa_rules: bool | None = of_the_recipe(
        "caissaRules", None, SWITCH, "", "Caissa's own skip rules, by opening, clock, score and material")
    decisive_skip: bool = of_the_recipe(
        "decisiveSkip", False, SWITCH, "", "thin out high scores that agree with the result")
    piece_count_target: bool = of_the_recipe(
        "pieceCountTarget", False, SWITCH, "", "sample towards a fixed distribution of piece counts")
    hmc_skip_from_20: bool = of_the_recipe(
        "hmcSkipFrom20", False, SWITCH, "", "skip by halfmove clock only above 20")
    batch_size: int = of_the_recipe(
        "batchSize", 32768, count(1, 262144), "N", "positions a step")
    optimizer: str = of_the_recipe(
        "optimizer", "adamw", values.word_of(OPTIMIZERS), "NAME", ", ".join(OPTIMIZERS))
    beta1: float = of_the_recipe(
        "beta1", 0.9, BETA, "X", "decay of Adam's first moment")
    beta2: float = of_the_recipe(
        "beta2", 0.999, BETA, "X", "decay of Adam's second moment")
    ft_decay: float = of_the_recipe(
        "ftDecay", 0.0025, FRACTION, "X", "weight decay of FT and its factorizer")
    tensor_rates: str | Sequence[str] | Mapping[str, float] = of_the_recipe(
        "tensorRates", (), by_name(number(0, 1e4), "FT.weights=0.1,L1=2"), "NAME=X,...",
        "factors of the learning rate, by tensor or layer: FT.weights, factorizer, L1.biases, L2, all ...")
    tensor_decays: str | Sequence[str] | Mapping[str, float] = of_the_recipe(
        "tensorDecays", (), by_name(number(0, 1e3), "all=0.01"), "NAME=X,...", "weight decays; they win over --ftDecay")
    tensor_clips: str | Sequence[str] | Mapping[str, float] = of_the_recipe(
        "tensorClips", (), by_name(number(0, 1e9, above=True), "L1.weights=1"), "NAME=X,...",
        "largest magnitudes, below the architecture's own")
    average_from: int | None = of_the_recipe(
        "averageFrom", None, values.or_none(count(0)), "POSITIONS|none",
        "from here on, keep the mean of the weights at the iterations' ends, and write it as a second net")
    positions_per_iteration: int = of_the_recipe(
        "positionsPerIteration", 2097152, count(), "N", "rounded to whole batches; takes K, M and B")
    validation_positions: int = of_the_recipe(
        "validationPositions", 262144, count(1, 2**24), "N", "size of the validation set")
    details_interval: int = of_the_recipe(
        "detailsInterval", 10**9, count(), "N", "positions between rows of the weights and test tables")
    best_by: str = of_the_recipe(
        "bestBy", "train_rmse", values.word_of(["train_rmse", "val_rmse"]), "COLUMN",
        "picks the best snapshot, or before any the best net: val_rmse, as with any held-out data, or train_rmse")
    iterations: int | None = process(
        "iterations", None, integer(0, values.MAX_COUNT), "N", "stop after N iterations of this process")
    stop_at: int | None = process(
        "stopAt", None, count(0), "POSITIONS",
        "stop once the run has trained this many positions; else with the schedule, but never under --recipe caissa")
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
    tensorboard: bool = process(
        "tensorboard", False, SWITCH, "", "also write the progress columns for TensorBoard")
    # Each stage is a mapping of the settings that it changes. It has no flag, since only a config can hold it.
    stages: Sequence[Mapping[str, object]] = field(default=(), hash=False)
    wdl: InitVar[float | None] = None  # stands for three of the options
    # fmt: on

    def __new__(cls, *unnamed: object, **given: object) -> Self:
        if unnamed:
            raise TrainerError("Settings takes its values by name; for a config, use Settings.from_config")
        for name in (given := _spelled_out(given)).keys() - {*OPTIONS, STAGES}:
            raise TrainerError(f"unknown setting {name!r}{suggestion(name, [*OPTIONS, STAGES, WDL])}")
        settings = super().__new__(cls)
        # Each value that was passed has its turn: a config's come before the flags that change it.
        vars(settings).update(_turns=dict.fromkeys(given, 0.0), _config=None)
        return settings

    def __post_init__(self, wdl: float | None) -> None:
        vars(self).update(_spelled_out({WDL: wdl}))
        for name in OPTIONS:
            vars(self)[name] = _checked(name, getattr(self, name))
        if not isinstance(self.stages, list | tuple) or not all(isinstance(each, Mapping) for each in self.stages):
            raise TrainerError("stages: expected a list of mappings")
        vars(self)[STAGES] = tuple(map(_checked_stage, self.stages))
        if not self.data:
            raise TrainerError("--data: expected at least one folder")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """From values that are named as on the command line."""
        return cls(**{flag if flag == STAGES else _name_of(flag): value for flag, value in flags.items()})

    @classmethod
    def from_config(cls, path: str | Path, **changes: Any) -> Self:
        """From a YAML config. The changes win over it, as flags do."""
        place = path_argument("path", path)
        return cls.from_flags(read_config(place)).as_read_from(place).changed(**changes)

    def _with_history(self, turns: dict[str, float], config: Path | None) -> Self:
        """Only for an object that has just been made."""
        vars(self).update(_turns=turns, _config=config)
        return self

    def as_read_from(self, config: Path) -> Self:
        return self.changed()._with_history(vars(self)["_turns"], config.absolute())

    @property
    def config(self) -> Path | None:
        """The file that these settings come from. One that names no recipe has Caissa's."""
        return cast(Path | None, vars(self)["_config"])

    def is_outdated(self, name: str) -> bool:
        """Whether one of its GOVERNORS was given later than it."""
        turns = vars(self)["_turns"]
        return name in turns and any(turns.get(other, -1) > turns[name] for other in GOVERNORS.get(name, ()))

    def given(self) -> dict[str, Any]:
        """The settings that were passed, as opposed to defaults."""
        given = {name: getattr(self, name) for name in OPTIONS if name in vars(self)["_turns"]}
        return given | ({STAGES: self.stages} if self.stages else {})

    def said(self) -> dict[str, Any]:
        """Those of them that have a value."""
        return {name: value for name, value in self.given().items() if value is not None}

    def changed(self, **changes: Any) -> Self:
        """A change holds in every stage."""
        changes = _spelled_out(changes)
        overridden = changes.keys() - STAGE_KEYS.keys()
        stages = [{key: value for key, value in stage.items() if key not in overridden} for stage in self.stages]
        kept: dict[str, Any] = self.given() | ({STAGES: stages} if stages else {})
        turns = vars(self)["_turns"] | dict.fromkeys(changes, max(vars(self)["_turns"].values(), default=0) + 1)
        return type(self)(**kept | changes)._with_history(turns, self.config)

    def respelled(self, values: Mapping[str, Any]) -> Self:
        """With other words for the same values, so that nothing counts as given later."""
        turns = dict.fromkeys(values, 0.0) | vars(self)["_turns"]
        return type(self)(**self.given() | dict(values))._with_history(turns, self.config)

    def without(self, names: Collection[str]) -> Self:
        """As if these had not been passed."""
        turns = {name: turn for name, turn in vars(self)["_turns"].items() if name not in names}
        kept = {name: value for name, value in self.given().items() if name in turns}
        return type(self)(**kept)._with_history(turns, self.config)

    def of_stage(self, own: Mapping[str, Any]) -> Self:
        """A stage's own values come after those above it in the config, and before any flags."""
        shared, turn = self.without([STAGES]), vars(self)["_turns"][STAGES] + 0.5
        turns = vars(shared)["_turns"] | dict.fromkeys(own, turn)
        return type(self)(**shared.given() | dict(own))._with_history(turns, self.config)

    @property
    def batches_per_iteration(self) -> int:
        return max(1, (self.positions_per_iteration + self.batch_size // 2) // self.batch_size)

    @property
    def iteration_size(self) -> int:
        return self.batches_per_iteration * self.batch_size


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Settings) if each.metadata}
NAMES = {option.flag: name for name, option in OPTIONS.items()}
# From `filters` to the last skip rule: the options that decide which positions are trained and validated on.
FILTER_OPTIONS = list(OPTIONS)[list(OPTIONS).index("filters") : list(OPTIONS).index("hmc_skip_from_20") + 1]
FILTER_FLAGS = [OPTIONS[name].flag for name in FILTER_OPTIONS]


def _name_of(flag: str) -> str:
    if flag not in (*NAMES, WDL):
        raise TrainerError(f"unknown setting {flag!r}{suggestion(flag, [*NAMES, STAGES, WDL])}")
    return NAMES.get(flag, flag)


def _spelled_out(given: Mapping[str, Any]) -> dict[str, Any]:
    """With the options that `wdl` stands for in its place."""
    rest = {name: value for name, value in given.items() if name != WDL}
    if given.get(WDL) is None:
        return rest
    try:
        weight = round(1 - FRACTION(given[WDL]), 12)  # or 1 - 0.7 would not be the 0.3 of a lambda flag
    except ValueError as error:
        raise TrainerError(f"--wdl: expected {error}, not {given[WDL]!r}") from None
    lambdas = {"start_lambda": weight, "end_lambda": weight, "lambda_fade": 0}
    for name in sorted(lambdas.keys() & rest.keys()):
        raise TrainerError(f"--wdl and --{OPTIONS[name].flag} both weigh the game's result; use one of them")
    return rest | lambdas


def _checked(name: str, value: object) -> Any:
    option = OPTIONS[name]
    if value is None:
        if getattr(Settings, name) is not None:
            raise TrainerError(f"--{option.flag} has no value")
        return None
    try:
        return option.parse(value)
    except ValueError as error:
        raise TrainerError(f"--{option.flag}: expected {error}, not {value!r}") from None


def _checked_stage(stage: Mapping[str, object]) -> dict[str, object]:
    """Returns the stage under the names of the fields. It may use those or the flags."""
    checked = {}
    for key, value in stage.items():
        if (own := "startFrom" if key == "start_from" else key) in STAGE_KEYS:
            try:
                checked[own] = STAGE_KEYS[own](value)
            except ValueError as error:
                raise TrainerError(f"a stage's {key}: expected {error}, not {value!r}") from None
        elif key == STAGES or (name := key if key in OPTIONS else _name_of(key)) in (*FIRST_STAGE_ONLY, "iterations"):
            raise TrainerError(f"{key} belongs to the whole recipe, not to a stage")
        else:
            checked[name] = value if name == WDL else _checked(name, value)
    return _spelled_out(checked)


def read_config(path: Path) -> Flags:
    """Checked values by flag name."""
    return flags_in(read_yaml(path), path, Settings.from_flags)


def schedule_positions(settings: Settings) -> int:
    return round(float(settings.training_length) * 1e9)


class WinCurve(NamedTuple):
    """nnue-pytorch's. The expected score of x is the mean of the two `sigmoid((x +- offset) / spread)`."""

    offset: float
    eval_spread: float
    score_spread: float


def win_curve_of(settings: Settings) -> WinCurve | None:
    numbers = cast(tuple[float, ...], settings.win_curve)
    if len(numbers) != len(WinCurve._fields) or min(numbers[1:]) < 1:
        raise TrainerError("--winCurve: expected an offset and two spreads of 1 or more, such as 270,340,380")
    return WinCurve(*numbers) if settings.loss == "nnue-pytorch" else None


def asked_architecture(settings: Settings) -> Architecture | None:
    return architecture_spelled(str(settings.arch)) if settings.arch else None


def with_architecture(settings: Settings, architecture: Architecture) -> Settings:
    """The width of the settings' own file stays on record, so that a later run can tell whether it has been edited."""
    as_in_the_file = architecture.with_width((asked_architecture(settings) or architecture).width)
    return settings.changed(arch=spelling_of(as_in_the_file), accumulator_size=architecture.width)


def for_random_weights(settings: Settings) -> Settings:
    """With all filled in that the architecture decides."""
    architecture = architecture_of(settings)
    if settings.factorizer_init:
        architecture = with_added_factorizer(architecture)
    ft_init = settings.given().get("ft_init", initial_deviations(architecture, settings.init == UNIFORM)[0])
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
