"""Refuses a count that can only be meant in another unit, and a setting that can have no effect."""

from collections.abc import Collection, Iterator

from cudatrainer.errors import TrainerError
from cudatrainer.settings import OPTIONS, RANDOM_START, Settings, architecture_of, schedule_positions
from cudatrainer.support.values import abbreviated
from cudatrainer.training.objective import optimizer_of

MOST_BILLIONS = 10_000
FEWEST_POSITIONS = 1000  # a count below this and below a batch is meant in billions; but 1 is a way to say "at once"
COUNTS = "stop_at", "average_from", "lr_step", "checkpoint_interval"
DECAYED_BY_FT_DECAY = {"all", "ft", "ft.weights"}


def idle_settings(settings: Settings) -> Iterator[tuple[str, str]]:
    """Each one that the others leave without effect, and why. `settings.GOVERNORS` has those others."""
    if settings.lr_schedule != "step":
        yield from ((name, "without --lrSchedule step") for name in ("lr_step", "lr_gamma"))
    if settings.lr_schedule in ("step", "constant"):
        yield "end_lr", f"under --lrSchedule {settings.lr_schedule}"
    if settings.loss != "nnue-pytorch":
        yield "win_curve", "without --loss nnue-pytorch"
    if settings.lambda_fade and not (settings.start_lambda or settings.end_lambda):
        yield "lambda_fade", "while --startLambda and --endLambda are 0"
    if settings.net and not settings.resume:
        yield from ((name, "beside --net, which gives the weights") for name in RANDOM_START)
    elif not settings.resume and not architecture_of(settings).topology.has_lists:
        yield "threat_init", "in a net without threats"
    if any(entry.partition("=")[0] in DECAYED_BY_FT_DECAY for entry in settings.tensor_decays):
        yield "ft_decay", "since --tensorDecays, or the recipe's, gives FT its decay"
    if settings.sparsity_penalty and not optimizer_of(settings).trains_ft:
        yield "sparsity_penalty", "while the tables are frozen"
    if len(settings.data_weights) == 1:
        yield "data_weights", "with one path of --data; give each file or folder that has a weight as a path"


def _mistaken_counts(settings: Settings, names: Collection[str]) -> Iterator[str]:
    length, billions = schedule_positions(settings), float(settings.training_length)
    if "training_length" in names and billions > MOST_BILLIONS:
        yield (
            f"--trainingLength {billions:.0f}: a bare number counts billions, and at most {MOST_BILLIONS:,} of them. "
            "Write a number of positions with K, M or B"
        )
    if {"training_length", "batch_size"} & set(names) and length < settings.batch_size:
        yield f"--trainingLength: {length:,} positions are less than one batch of {settings.batch_size:,}"
    for name in COUNTS:
        if name in names and 1 < (count := getattr(settings, name) or 0) < min(settings.batch_size, FEWEST_POSITIONS):
            yield f"--{OPTIONS[name].flag} {count}: that is {count} positions, not billions; for those, write {count}B"
    if "average_from" in names and settings.average_from and settings.stop_at is not None:
        # A run may be stopped early and go on later, but not if nothing says that it is any longer.
        end = max(settings.stop_at, length if settings.training_length != Settings.training_length else 0)
        if settings.average_from >= end + settings.iteration_size:
            yield (
                f"--averageFrom {abbreviated(settings.average_from)} has no effect, since the run ends at "
                f"{abbreviated(end)} positions"
            )


def refuse_mistakes(asked: Settings, settings: Settings, before: Settings | None = None) -> None:
    """`settings` are what the run makes of `asked`. A value that it has had `before` is no mistake."""
    usual = before or Settings()
    names = [name for name, value in asked.said().items() if name in OPTIONS and value != getattr(usual, name)]
    for mistake in _mistaken_counts(settings, names):
        raise TrainerError(mistake)
    for name, reason in idle_settings(settings):
        is_moot = asked.is_outdated(name) or getattr(asked, name) == getattr(Settings(), name)
        if name in names and not is_moot:
            raise TrainerError(f"--{OPTIONS[name].flag} has no effect {reason}")
