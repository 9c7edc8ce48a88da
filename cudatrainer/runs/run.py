"""A run that is ready to train: its weights on a device, its data, and its state."""

import math
import weakref

from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.fen import parse_fens
from cudatrainer.device import open_device, usable_cores
from cudatrainer.device.base import PinnedBatch
from cudatrainer.evaluation import ResidentPositions, Validation
from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.model import Model, eval_of, shape_of
from cudatrainer.network import Network, Optimizer
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.settings_file import write_settings_file
from cudatrainer.runs.start import Start
from cudatrainer.runs.tables import TEST_FENS
from cudatrainer.supply import Supply
from kernels.common import ENGINE_WIDTH

MEMORISING_PASSES = 4


class Run:
    def __init__(self, start: Start, model: Model, console: Console) -> None:
        self.start, self.settings, self.state, self.positions = start, start.settings, start.state, start.positions
        self._console = console
        settings, shape = start.settings, shape_of(model)
        self.device, reason = open_device(settings.device, settings.threads)
        self.close = weakref.finalize(self, self.device.close)
        self.supply = Supply(settings, start.data, start.held_out, console.warn)

        optimizer = Optimizer(
            (settings.beta1, settings.beta2), settings.ft_decay, not settings.freeze_feature_transformer
        )
        self.network = Network(self.device, shape, settings.batch_size, optimizer)
        self.validation = Validation(self.network, self.supply.validation)
        tests = make_examples(parse_fens(TEST_FENS), Labelling())
        self._tests = ResidentPositions(self.device, self.network.fork(), shape, tests)
        # A batch for each loader thread, and a few that wait for the device.
        self.ring = [
            PinnedBatch(self.device, shape, settings.batch_size) for _ in range(self.device.loader_threads + 3)
        ]
        self.network.load(model)
        self._may_memorise = start.data.records < math.prod(shape.layers.ft)

        console.say(f"Device: {self.device.label}, {self.device.description} ({reason})")
        console.say(f"Network: (32x768 -> {shape.width})x2 -> 16 -> 32 -> 1, {shape.variants} variants")
        console.say(f"Data: {start.data.records:,} positions in {len(start.data.files):,} files")
        if settings.iteration_size != settings.positions_per_iteration:
            console.say(
                f"An iteration is rounded from {settings.positions_per_iteration} to {settings.iteration_size} "
                f"positions: {settings.batches_per_iteration} whole batches of {settings.batch_size}"
            )
        if shape.width != ENGINE_WIDTH:
            console.warn(
                f"the accumulator is {shape.width} wide; the engine loads this net only if it is compiled for that "
                f"width instead of {ENGINE_WIDTH}"
            )

    def test_evals(self) -> list[int]:
        return eval_of(self._tests.evaluate(self.network.fork(), self.network.mirrors)).tolist()

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.network.read_model(), self.positions, self.state.as_trailer())

    def write_settings(self, folder: RunFolder) -> None:
        data, keep = self.start.data, self.supply.keep_by_piece_count
        facts = {
            "device": f"{self.device.label} ({self.device.description})",
            "threads": self.settings.threads or usable_cores(),
            "startPositions": self.positions,
            "warmupIterations": self.state.warmup_iterations,
            "dataFiles": len(data.files),
            "dataBytes": sum(data.sizes),
            "dataFingerprint": self.state.fingerprints[0],
            "validationFingerprint": self.state.fingerprints[1],
            "run": self.state.lineage,
        }
        if keep is not None:
            facts["pieceCountKeepProb"] = ",".join(f"{p:.6g}" for p in keep)
        write_settings_file(folder, self.settings, self.start.resumed, facts)

    def warn_if_memorising(self, passes: int) -> None:
        """Large sets are also passed over many times, but they outnumber the weights."""
        if self._may_memorise and passes >= MEMORISING_PASSES:
            self._may_memorise = False
            self._console.warn(
                f"the data has only {self.start.data.records:,} positions and has been seen {passes} times: the net is "
                "memorising it. Add data, and judge the net on --validationData"
            )

    def report_damage(self) -> None:
        for path, count in self.supply.damage.by_file.items():
            self._console.warn(f"{path}: skipped {count} invalid record{'s' * (count > 1)}")
