"""The defaults that `--recipe` chooses, by the names of the settings. docs/tuning.md gives the reasons."""

import math
from typing import Any, NamedTuple, TypeAlias

from cudatrainer.nets.architecture import Architecture, EvalRule
from cudatrainer.nets.containers.stockfish import Stockfish
from cudatrainer.nets.presets import ADDED_FACTORIZER, PRESETS
from cudatrainer.settings import AUTO, CAISSA, NNUE_PYTORCH, UNIFORM, Settings
from cudatrainer.support.values import STOCKFISHS_UNITS
from cudatrainer.training.lengths import fitting_iteration
from kernels.activations import ACCUMULATOR_ACTIVATIONS
from kernels.spec import Topology

Values: TypeAlias = dict[str, Any]

# Caissa's are the settings' own defaults.
FIXED: dict[str, Values] = {
    CAISSA: {},
    "bullet": {
        **{"filters": "none", "batch_size": 16384, "optimizer": "bullet-adamw", "tensor_decays": {"all": 0.01}},
        **{"lr": 1e-3, "end_lr": 2.43e-6, "training_length": 4},
        **{"start_lambda": 0.25, "end_lambda": 0.25, "lambda_fade": 0},
    },
    NNUE_PYTORCH: {
        **{"filters": "nnue-pytorch", "batch_size": 16384, "optimizer": "ranger", "ft_decay": 0},
        **{"lr": 8.75e-4, "lr_schedule": "step", "lr_step": 100_000_000, "lr_gamma": 0.992, "training_length": 80},
        **{"loss": "nnue-pytorch", "start_lambda": 1, "end_lambda": 1, "lambda_fade": 0},
    },
}
CAISSAS_PRESETS = "caissa-12", "caissa-15", "caissa-17", "threats"

# Up to the first amount of data, `auto` has what was measured best. From the second on it has the published values.
LITTLE, PLENTY = 1e6, 1e9
FILLS_EVERY_ROW = 5e7  # positions. With fewer, the rows that few positions use learn more slowly
SLOWEST_THREATS, THREAT_DECAY = 0.04, 100
WIDTH_AT_FULL_RATE, FASTEST_L1 = 384, 6  # a step moves L1's sums by more, the more inputs they have
SMALL_START = 0.005  # larger random weights would outweigh what little data can teach
ACCUMULATOR_SPREAD = 5  # against that of a weight, with the usual number of pieces
LONGEST = 160e9


class Pace(NamedTuple):
    """What `auto` moves gradually from its values for little data to the published ones."""

    lr: float
    end_lr: float
    start_lambda: float
    end_lambda: float
    fade_speed: float  # 1 / lambdaFade
    bucket_leak: float
    passes: float


FOR_LITTLE = Pace(2.5e-3, 1e-5, 1, 1, 0, 1, 4)
SHALLOW_ON_LITTLE = FOR_LITTLE._replace(lr=5e-3)  # for one dense layer after king buckets
TUNING_ON_LITTLE = FOR_LITTLE._replace(lr=5e-4, passes=2)
TUNING_STOCKFISHS = TUNING_ON_LITTLE._replace(lr=1e-5)  # at any higher rate, an official net only gets worse
CAISSAS_STAGES = Pace(1e-3, 2.5e-6, 0.9, 0.5, 1 / 120, 0.5, 8), Pace(1e-4, 2.5e-6, 0, 0, 1 / 120, 0.5, 8)
BULLETS = Pace(1e-3, 2.43e-6, 0.25, 0.25, 0, 0, 8)
NNUE_PYTORCHS = Pace(8.75e-4, 1.4e-6, 1, 1, 0, 0, 8)


def usual_recipe(architecture: Architecture) -> str:
    return CAISSA if architecture.name.removesuffix(ADDED_FACTORIZER) in CAISSAS_PRESETS else AUTO


def is_worth_rounding(architecture: Architecture) -> bool:
    """bullet's presets train as well rounded, and faster. An own architecture file has the last word."""
    return not architecture.is_rounded and architecture.name.removesuffix(ADDED_FACTORIZER) in PRESETS


def _is_stockfishs(architecture: Architecture) -> bool:
    return isinstance(architecture.layout.container, Stockfish)


def _rounded(value: float) -> float:
    """To two digits, which also makes it the same on every machine."""
    return float(f"{value:.2g}")


def _pace(architecture: Architecture, positions: int, is_tuning: bool) -> Pace:
    is_caissas, topology = architecture.eval_rule is EvalRule.CAISSA, architecture.topology
    others = NNUE_PYTORCHS if _is_stockfishs(architecture) else BULLETS
    published = CAISSAS_STAGES[is_tuning] if is_caissas else others._replace(lr=1e-4) if is_tuning else others
    if positions >= PLENTY:
        return published
    is_shallow = len(topology.dense) == 1 and not topology.is_flat
    tuning = TUNING_STOCKFISHS if _is_stockfishs(architecture) else TUNING_ON_LITTLE
    little = tuning if is_tuning else SHALLOW_ON_LITTLE if is_shallow else FOR_LITTLE
    way = max(math.log(positions / LITTLE), 0) / math.log(PLENTY / LITTLE)
    return Pace(*(_rounded(near + way * (far - near)) for near, far in zip(little, published, strict=True)))


def _small_start(topology: Topology) -> float:
    """But not so small that a shift leaves nothing of L1's inputs, since no gradient might then reach them."""
    if not (topology.shift and topology.is_rounded):
        return SMALL_START
    degree = ACCUMULATOR_ACTIVATIONS[topology.activation].degree
    return max(SMALL_START, _rounded(2 ** (topology.shift / degree) / topology.ft.weights.scale / ACCUMULATOR_SPREAD))


def _rates_and_start(asked: Settings, architecture: Architecture, positions: int, is_tuning: bool) -> Values:
    """Little data cannot fill the king buckets or the threats, so the net learns in the rows that all share."""
    topology, filled = architecture.topology, min(positions / FILLS_EVERY_ROW, 1)
    can_share = topology.ft.is_factorized or (topology.ft.buckets > 1 and asked.factorizer and not is_tuning)
    rates = {
        "FT.weights": filled if can_share else 1,
        "psqt": filled if topology.psqt else 1,
        **{table.name: max(filled, SLOWEST_THREATS) for table in architecture.listed},
        "L1": min(WIDTH_AT_FULL_RATE / architecture.width, FASTEST_L1) ** (1 - filled),
    }
    values: Values = {"tensor_rates": {name: _rounded(rate) for name, rate in rates.items() if _rounded(rate) != 1}}
    if is_tuning:
        return values
    if topology.has_lists:
        decay = _rounded(THREAT_DECAY * min(LITTLE / positions, 1) * (1 - filled))
        values |= {"threat_init": 0, "tensor_decays": {table.name: decay for table in architecture.listed if decay}}
    starts_shared = can_share and asked.given().get("factorizer_init") != 0
    spread = _small_start(topology)
    return values | ({"ft_init": 0, "factorizer_init": spread} if starts_shared else {"ft_init": spread})


def _batch_size(architecture: Architecture, positions: int, largest: int) -> int:
    """A step costs a net with king buckets much, however small its batch."""
    wanted = math.sqrt(positions) * (2 if architecture.topology.is_flat else 4)
    return int(min(max(2 ** round(math.log2(wanted)), 64), largest))


def _auto(asked: Settings, architecture: Architecture, positions: int, is_tuning: bool) -> Values:
    """A value that depends on another follows the one that was asked for."""
    is_caissas, given = architecture.eval_rule is EvalRule.CAISSA, asked.given()
    pace, largest_batch = _pace(architecture, positions, is_tuning), 32768 if is_caissas else 16384
    batch = given.get("batch_size", _batch_size(architecture, positions, largest_batch))
    wanted = max(given["training_length"] * 1e9 if "training_length" in given else pace.passes * positions, batch)
    iteration = given.get("positions_per_iteration") or fitting_iteration(round(wanted), batch)
    size = asked.changed(batch_size=batch, positions_per_iteration=iteration).iteration_size
    iterations, rate = max(round(min(wanted, LONGEST) / size), 1), given.get("lr", pace.lr)
    values: Values = {
        "batch_size": batch,
        "positions_per_iteration": iteration,
        "training_length": iterations * size / 1e9,
        "lr": rate,
        "end_lr": min(pace.end_lr, _rounded(rate / 10)),
        "start_lambda": pace.start_lambda,
        "end_lambda": given.get("start_lambda", pace.end_lambda),
        "lambda_fade": round(1 / pace.fade_speed) if pace.fade_speed > 1e-6 else 0,
        "bucket_leak": pace.bucket_leak if architecture.topology.output_buckets > 1 else 0,
    }
    if is_worth_rounding(architecture):
        values["rounded"] = True
    if _is_stockfishs(architecture):
        values["loss"] = FIXED[NNUE_PYTORCH]["loss"]
    if positions >= PLENTY and _is_stockfishs(architecture):
        published = {name: FIXED[NNUE_PYTORCH][name] for name in ("filters", "optimizer", "ft_decay")}
        return values | published | {"lr_schedule": "exponential"} | ({} if is_tuning else {"init": UNIFORM})
    if positions >= PLENTY:
        return values | ({} if is_caissas else {name: FIXED["bullet"][name] for name in ("optimizer", "tensor_decays")})
    values |= {"lr_schedule": "linear", "warmup_iterations": min(iterations // 16, 50)}
    return values | _rates_and_start(asked, architecture, positions, is_tuning)


def values_of(recipe: str, asked: Settings, architecture: Architecture, positions: int, is_tuning: bool) -> Values:
    """For a run on so many positions. It is tuning if it begins from trained weights."""
    values = _auto(asked, architecture, positions, is_tuning) if recipe == AUTO else dict(FIXED[recipe])
    if recipe == NNUE_PYTORCH and not is_tuning:
        values["init"] = UNIFORM
    if recipe in (AUTO, NNUE_PYTORCH) and _is_stockfishs(architecture):
        values["score_scale"] = STOCKFISHS_UNITS
    return values
