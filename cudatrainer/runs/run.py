"""A run that is ready to train: its weights on a device, its data, and its state."""

import copy
import weakref
import zlib
from contextlib import AbstractContextManager
from dataclasses import replace

import numba

from cudatrainer.board.fen import parse_fens
from cudatrainer.dataset.features import make_examples
from cudatrainer.dataset.sampler import Cursor
from cudatrainer.device import open_device, usable_cores
from cudatrainer.flat_network import network_type
from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.nets.evals import eval_of
from cudatrainer.nets.model import Model
from cudatrainer.nets.presets import ADDED_FACTORIZER, PRESETS
from cudatrainer.network import already_complete
from cudatrainer.runs.agreement import require_alike
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.identity import as_text
from cudatrainer.runs.run_data import validation_folders
from cudatrainer.runs.settings_file import TERMS_KEY, WORTH_KEY, write_settings_file
from cudatrainer.runs.start import Fresh, Start
from cudatrainer.runs.state import RunState
from cudatrainer.runs.tables import TEST_FENS
from cudatrainer.settings import NAMES, architecture_of, schedule_positions
from cudatrainer.support.log import log
from cudatrainer.support.ranks import Ranks
from cudatrainer.support.text import flowed
from cudatrainer.support.version import __version__
from cudatrainer.training.data import TrainingData
from cudatrainer.training.loader import Loader, pinned_ring
from cudatrainer.training.objective import optimizer_of
from cudatrainer.training.scoring import ResidentPositions
from cudatrainer.training.shards import join
from cudatrainer.training.sum_exchange import SumExchange
from cudatrainer.training.validation import Errors, Validation, without_repeats
from cudatrainer.weights_storage import Extent, HostCopy


class Run:
    def __init__(self, start: Start, shard: Model, console: Console, ranks: Ranks) -> None:
        self.start, self.settings, self.state, self.positions = start, start.settings, start.state, start.positions
        self.ranks, self.architecture = ranks, architecture_of(start.settings)  # the whole net's, not the shard's
        settings = start.settings
        self._threads = settings.threads or ranks.cores or usable_cores()
        self.device, reason = open_device(settings.device, self._threads, ranks.local_rank)
        self.close = weakref.finalize(self, self.device.close)
        require_alike(ranks, {"device": "cpu" if self.device.is_host else "cuda"}, "kinds of device")
        terms, threads = self.state.terms, self.device.loader_threads
        self.validation_filters = terms.validation_filters(settings) if terms else None
        self.training_data = TrainingData(
            settings,
            *start.data,
            threads,
            self.state.hold_out,
            not terms,
            self.validation_filters,
            self.state.score_scales or (),
        )
        self.state.score_scales = kept if terms and any(kept := self.training_data.kept_scales) else None
        self.worth, self.caveat = start.data.worth(self.state.hold_out)

        exchange = SumExchange(ranks, self.device, settings.cuda_aware_mpi) if ranks.count > 1 else already_complete
        kind = network_type(shard.architecture)
        self.network = kind(
            self.device, shard.architecture, settings.batch_size, optimizer_of(settings), exchange, settings.rounded
        )
        self.validation = Validation(self.network, *without_repeats(self.training_data.validation))
        self._tests = ResidentPositions.beside(self.network, make_examples(parse_fens(TEST_FENS), self.architecture))
        self._ring = pinned_ring(
            self.device, self.network.architecture.topology, settings.batch_size, self.device.loader_threads
        )
        self.network.load(shard)
        self.is_whole = True  # false within an iteration
        self._describe(console, reason)

    def _describe(self, console: Console, reason: str) -> None:
        start, settings, ranks = self.start, self.settings, self.ranks
        for rank, device in enumerate(ranks.collect(f"{self.device.label}, {self.device.description} ({reason})")):
            console.say(f"Device{f' of rank {rank}' if ranks.count > 1 else ''}: {device}")
        console.say(f"Network: {self.architecture}")
        console.say(f"Data: {start.data.training.amount}, from {start.data.training}")
        if left_out := start.data.training.left_out:
            console.say(flowed("Not trained on, since it is validation data: ", map(str, left_out)))
        console.say(f"Validation: {self._validation_source()}")
        if not start.data.validation and (folders := validation_folders(settings)):
            console.say(f"The run began without {folders[0]}; to validate on that, give it as --validationData")
        console.say(self._recipe())
        for place, scale in self.training_data.fitted_scales.items():
            console.say(f"Fitted score scale of {place}: {scale:g}")
        if settings.iteration_size != settings.positions_per_iteration:
            console.say(
                f"An iteration is rounded from {settings.positions_per_iteration} to {settings.iteration_size} "
                f"positions: {settings.batches_per_iteration} whole batches of {settings.batch_size}"
            )
        preset = PRESETS.get(self.architecture.name.removesuffix(ADDED_FACTORIZER), self.architecture)
        width, engine_width = self.architecture.width, preset.width
        if (
            width != engine_width and self.architecture.layout.container.tells_kind
        ):  # bullet's presets have no engine of their own
            log.warning(
                f"the accumulator is {width} wide; the engine loads this net only if it is compiled for that "
                f"width instead of {engine_width}"
            )

    def _validation_source(self) -> str:
        hold_out, (data, validation) = self.state.hold_out, self.start.data
        if validation:
            return f"{validation.amount}, from {validation}"
        if not hold_out.threshold:
            return "drawn from the training data"
        keys = {"games" if hold_out.by_games and file.format.has_games else hold_out.rule for file in data.members}
        return f"{hold_out.share:.1%} of the data, held out by {' and '.join(sorted(keys))}"

    def _recipe(self) -> str:
        """With those of its choices that are in force, as flags."""
        settings, chosen = self.settings, self.state.terms.chosen if self.state.terms else {}
        values = {flag: getattr(settings, NAMES[flag]) for flag in chosen if flag not in ("recipe", "validationSeed")}
        shown = {
            flag: as_text(value) for flag, value in values.items() if as_text(value) == as_text(chosen[flag]) != ""
        }
        if "trainingLength" in shown:
            shown["trainingLength"] = f"{schedule_positions(settings) / 1e6:.9g}M"
        began = ", with " if isinstance(self.start, Fresh) else "; the run began with "
        lead = f"Recipe: {settings.recipe}" + (began if shown else "")
        return flowed(lead, (f"--{flag} {text.replace(';', ',')}" for flag, text in shown.items()))

    def loader(self) -> AbstractContextManager[Loader]:
        cursor = Cursor(*self.state.cursor)
        return self.training_data.loader(self._ring, self.device.loader_threads, self.positions, cursor)

    def copy_to_host(self, extent: Extent) -> HostCopy | None:
        """The whole network for the leader."""
        shards = self.ranks.collect(self.network.copy_to_host(extent))
        return join(shards) if shards else None

    def check_replicas(self) -> None:
        """The copies of the small layers drift apart if their devices round differently, or their data differs."""
        if self.ranks.count > 1:
            checksum = "-".join(f"{zlib.crc32(each.tobytes()):08x}" for each in self.network.common_weights().values())
            require_alike(
                self.ranks,
                {"checksum": checksum},
                "copies of the shared weights (give all the same data and model of device)",
            )

    def test_evals(self) -> list[int]:
        raw = self._tests.evaluate(self.network.fork(), self.network.quantized)
        return eval_of(raw, self.architecture).tolist()

    def errors(self) -> Errors:
        network = self.network
        latest = self.validation.error_of(network.quantized)
        return Errors(latest, self.validation.error_of(network.quantized_average()) if network.averaged else None)

    def metric(self) -> float | None:
        """The present net's error under --bestBy. All ranks take part."""
        is_own_error = self.state.terms and self.settings.best_by == "val_rmse"
        return self.validation.error_of(self.network.quantized) if is_own_error else self.state.metric

    @property
    def warmup_iterations(self) -> int:
        asked = self.settings.warmup_iterations
        return self.state.warmup_iterations if asked is None else asked

    def state_to_save(self) -> RunState:
        return replace(copy.deepcopy(self.state), metric=self.metric())

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.network.read_model(), self.positions, self.state_to_save().as_trailer())

    def write_settings(self, folder: RunFolder) -> None:
        data, keep = self.start.data.training, self.training_data.keep_by_piece_count
        facts: dict[str, object] = {
            "build": f"cudatrainer {__version__}, numba {numba.__version__}",
            "device": f"{self.device.label} ({self.device.description})",
            "threads": self._threads,
            "ranks": self.ranks.count,
            "warmupIterations": self.warmup_iterations,
            "dataFiles": len(data.files),
            "dataBytes": sum(data.sizes),
            "dataFingerprint": self.state.fingerprints[0],
            "validationFingerprint": self.state.fingerprints[1],
            "run": self.state.run_id,
            WORTH_KEY: self.worth,
            "validationScored": self.validation.size,
            "validationFilters": self.validation_filters,
        }
        if self.state.terms:
            facts[TERMS_KEY] = self.state.terms.as_json()
        if fitted := self.training_data.fitted_scales:
            facts["fittedScoreScales"] = tuple(fitted.values())
        if keep is not None:
            facts["pieceCountKeepProb"] = ",".join(f"{p:.6g}" for p in keep)
        write_settings_file(folder, self.settings, self.positions, isinstance(self.start, Fresh), facts)
