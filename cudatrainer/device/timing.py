"""How long a device's steps take, measured by its own events."""

from collections import deque
from typing import NamedTuple

from cudatrainer.device.base import Device, Event

MAX_PENDING = 256  # steps; the host is never so far ahead that it must wait for the oldest


class StepTimes(NamedTuple):
    due: Event  # the stream is ready for the batch
    started: Event  # the batch has arrived
    ended: Event


class StepTimer:
    """It reuses its events, so an iteration may have any number of steps."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pending: deque[StepTimes] = deque()
        self._spare: list[StepTimes] = []
        self._with_waits_ms = self._without_ms = 0.0

    @property
    def before_last(self) -> StepTimes | None:
        return self._pending[-2] if len(self._pending) >= 2 else None

    def next_step(self) -> StepTimes:
        if len(self._pending) == MAX_PENDING:
            self._pending[0].ended.synchronize()
            self._count_oldest()
        new = (self._device.event(timed=True) for _ in StepTimes._fields)
        self._pending.append(self._spare.pop() if self._spare else StepTimes(*new))
        return self._pending[-1]

    def _count_oldest(self) -> None:
        self._spare.append(times := self._pending.popleft())
        self._with_waits_ms += times.ended.milliseconds_since(times.due)
        self._without_ms += times.ended.milliseconds_since(times.started)

    def take_totals(self) -> tuple[float, float]:
        """The milliseconds with and without the waits for uploads. All the steps must have ended."""
        while self._pending:
            self._count_oldest()
        totals, self._with_waits_ms, self._without_ms = (self._with_waits_ms, self._without_ms), 0.0, 0.0
        return totals
