"""A run that is ready to train: its weights on a device, its data, and its state."""

import math
import weakref
import zlib
from contextlib import AbstractContextManager

from cudatrainer.dataset.features import Labelling, make_examples
from cudatrainer.dataset.fen import parse_fens
from cudatrainer.dataset.loader import Loader, pinned_ring
from cudatrainer.dataset.sampler import Cursor
from cudatrainer.device import open_device, usable_cores
from cudatrainer.evaluation import ResidentPositions, Validation
from cudatrainer.formats.checkpoint import Checkpoint
from cudatrainer.model import Model, eval_of, shape_of
from cudatrainer.network import Network, Optimizer, already_complete
from cudatrainer.ranks import Ranks
from cudatrainer.ranks.agreement import require_alike
from cudatrainer.ranks.exchange import SumExchange
from cudatrainer.ranks.shards import join
from cudatrainer.runs.console import Console
from cudatrainer.runs.folder import RunFolder
from cudatrainer.runs.settings_file import write_settings_file
from cudatrainer.runs.start import Start
from cudatrainer.runs.tables import TEST_FENS
from cudatrainer.supply import Supply
from cudatrainer.weights_storage import Snapshot, download
from kernels.common import ENGINE_WIDTH, Layers, Shape

MEMORISING_PASSES = 4


class Run:
    def __init__(self, start: Start, shard: Model, console: Console, ranks: Ranks) -> None:
        self.start, self.settings, self.state, self.positions = start, start.settings, start.state, start.positions
        self._console, self._ranks = console, ranks
        settings, shape = start.settings, shape_of(shard)
        self._threads = settings.threads or ranks.cores or usable_cores()
        self.device, reason = open_device(settings.device, self._threads, ranks.local_rank)
        self.close = weakref.finalize(self, self.device.close)
        require_alike(ranks, {"device": self.device.label.partition(":")[0]}, "kinds of device")
        self.supply = Supply(settings, start.data, start.held_out, console.warn)

        optimizer = Optimizer(
            (settings.beta1, settings.beta2), settings.ft_decay, not settings.freeze_feature_transformer
        )
        exchange = SumExchange(ranks, self.device, settings.cuda_aware_mpi) if ranks.count > 1 else already_complete
        self.network = Network(self.device, shape, settings.batch_size, optimizer, exchange)
        self.validation = Validation(self.network, self.supply.validation)
        self._tests = ResidentPositions.beside(self.network, make_examples(parse_fens(TEST_FENS), Labelling()))
        self._ring = pinned_ring(self.device, shape, settings.batch_size, self.device.loader_threads)
        self.network.load(shard)
        shape = Shape(shape.width * ranks.count)
        self._may_memorise = start.data.records < math.prod(shape.layers.ft)

        for rank, device in enumerate(ranks.collect(f"{self.device.label}, {self.device.description} ({reason})")):
            console.say(f"Device{f' of rank {rank}' * (ranks.count > 1)}: {device}")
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

    def loader(self) -> AbstractContextManager[Loader]:
        cursor = Cursor(*self.state.cursor)
        return self.supply.loader(self._ring, self.device.loader_threads, self.positions, cursor)

    def snapshot(self, masters: int) -> Layers[Snapshot] | None:
        """The whole network for the leader."""
        shards = self._ranks.collect(self.network.snapshot(masters))
        return join(shards) if shards else None

    def check_replicas(self) -> None:
        """The copies of the small layers drift apart if their devices round differently, or their data differs."""
        if self._ranks.count > 1:
            layers = (download(self.network.fork(), weights).data for weights in self.network.weights[2:])
            checksum = "-".join(f"{zlib.crc32(layer):08x}" for layer in layers)
            require_alike(
                self._ranks, {"checksum": checksum}, "copies of L2 and L3 (give all the same data and model of device)"
            )

    def test_evals(self) -> list[int]:
        return eval_of(self._tests.evaluate(self.network.fork(), self.network.mirrors)).tolist()

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.network.read_model(), self.positions, self.state.as_trailer())

    def write_settings(self, folder: RunFolder) -> None:
        data, keep = self.start.data, self.supply.keep_by_piece_count
        facts = {
            "device": f"{self.device.label} ({self.device.description})",
            "threads": self._threads,
            "ranks": self._ranks.count,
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
