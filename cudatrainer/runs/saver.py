"""Decides when a run saves what, and takes the weights off the device for it."""

from cudatrainer.formats.net_files import is_told_by_header
from cudatrainer.runs.early_best import EarlyBest
from cudatrainer.runs.neighbours import as_packed
from cudatrainer.runs.run import Run
from cudatrainer.runs.start import Fresh
from cudatrainer.runs.writer import Details, Save, Writer
from cudatrainer.training.iteration import Iteration, Listener

NET_SECONDS = 60  # by time, not by iterations: a fast card would write terabytes a day


class Saver(Listener):
    """Every rank has one, since a save takes all their shards. Without a writer it only hands over its own."""

    def __init__(self, run: Run, writer: Writer | None, best: EarlyBest) -> None:
        self._run, self._writer, self._best = run, writer, best
        self._is_saved = run.start.is_saved
        self._saved_at = self._net_saved_at = 0.0
        # Only a checkpoint beside such a net tells its architecture.
        self._net_lacks_a_witness = not self._is_saved and not is_told_by_header(as_packed(run.architecture))

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint of the present state is on the disk, or on its way."""
        return self._is_saved

    def begin(self) -> None:
        start = self._run.start
        if isinstance(start, Fresh) and start.own_source:  # it began from a file that it replaces
            self._save(Save(0, net=True, state=self._run.state_to_save()))
            if self._writer:
                self._writer.remove_source(start.own_source)

    def after(self, iteration: Iteration) -> None:
        settings, now = self._run.settings, iteration.elapsed_s
        if self._writer and self._is_saved and self._run.device.is_host:
            self._writer.wait()  # the next iteration's backup takes the room of the last save's copy
        milestone = iteration.milestone(settings.checkpoint_interval)
        self._is_saved = milestone is not None or now - self._saved_at >= 60 * settings.save_every
        net_is_due = self._is_saved or now - self._net_saved_at >= NET_SECONDS
        self._is_saved |= net_is_due and self._net_lacks_a_witness
        details = self._details() if iteration.milestone(settings.details_interval) else None
        if net_is_due or details:
            self._save(
                Save(
                    iteration.positions,
                    net_is_due,
                    self._run.state_to_save() if self._is_saved else None,
                    milestone,
                    details,
                )
            )
        if net_is_due:
            self._net_saved_at = now
        if self._is_saved:
            self._saved_at, self._net_lacks_a_witness = now, False

    def end(self) -> None:
        run = self._run
        writer = self._writer
        outcome = (writer.has_details(run.positions), writer.incomplete_save()) if writer else (False, None)
        has_details, incomplete = run.ranks.share(outcome)
        self._is_saved = self._is_saved and not incomplete
        milestone = incomplete.milestone if incomplete and incomplete.positions == run.positions else None
        # Even if nothing was trained: an earlier process may have left a net from further on.
        net_is_due = not self._is_saved or run.positions == run.start.positions
        state = None if self._is_saved else self._run.state_to_save()
        self._save(Save(run.positions, net_is_due, state, milestone, None if has_details else self._details()))

    def _details(self) -> Details:
        return Details(self._run.test_evals(), self._run.errors())

    def _save(self, save: Save) -> None:
        """Returns as soon as the weights are off the device."""
        if self._writer and save.net and (best := self._best.take_unsaved()):
            self._writer.submit_best(best)  # before any checkpoint that knows of it
        if self._writer:
            self._writer.wait()  # one copy in memory at a time
        if save.state:
            self._run.network.drop_backup()
        weights = self._run.copy_to_host(save.extent(self._run.architecture.topology))
        if self._writer and weights:
            self._writer.submit(save, weights)
