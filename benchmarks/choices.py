"""Times a CUDA step under each of the choices that only a card can settle, beside the present one."""

import argparse
import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.verdicts import print_table
from cudatrainer.cli import benchmark
from cudatrainer.cli.options import settings_of
from cudatrainer.device import open_device
from cudatrainer.device.base import Device
from cudatrainer.diagnostics.benchmark import Benchmark, step_milliseconds
from cudatrainer.diagnostics.harness import Harness
from kernels import backward, forward, optimizer
from kernels.cuda import listed, listed_gradient
from kernels.cuda.kernel import Kernel, device_function

Trial = Callable[[Device, ExitStack], object]  # changes things until the stack is closed


class Choice(NamedTuple):
    subject: str
    trial: Trial


def _remade(original: Any, label: str, resident: int | None) -> Any:
    """A kernel, or a factory of them, that is compiled anew and cached apart."""
    if not isinstance(original, Kernel):
        return functools.cache(lambda *choices: _remade(original(*choices), label, resident))
    kernel = copy.copy(original)
    kernel.choices, kernel.resident = original.choices + label, resident or original.resident
    return kernel


def compiled_with(subject: str, module: ModuleType, *kernels: str, resident: int | None = None, **names: Any) -> Choice:
    """Only those kernels' own bodies, and their launchers, may read the names."""
    changes = names | {name: _remade(getattr(module, name), subject, resident) for name in kernels}
    return Choice(subject, lambda _, stack: stack.enter_context(mock.patch.multiple(module, **changes)))


def _on_one_stream(device: Device, stack: ExitStack) -> None:
    stack.enter_context(mock.patch.object(device, "stream", return_value=device.stream()))


def _without_graphs(device: Device, stack: ExitStack) -> None:
    stack.enter_context(mock.patch.object(device, "recorded", lambda launches: launches))


def _crowded_from(entries: int) -> Choice:
    subject = f"listed rows are crowded from {entries} entries"
    parts = (
        compiled_with(subject, listed, "_schedule_threat_rows", CROWD=entries),
        compiled_with(subject, listed_gradient, "_weigh_entries", "_update_threats", CROWD=entries),
    )
    return Choice(subject, lambda *arguments: [part.trial(*arguments) for part in parts])


_span_and_run = forward._span_and_run
_other_order = device_function(lambda spans, has_lists: _span_and_run(spans, not has_lists))
OF_ANY_TABLE = [
    Choice("one stream", _on_one_stream),
    *(compiled_with(f"accumulate: {slots} slots a block", forward, BLOCK_SLOTS=slots) for slots in (128, 2048)),
    compiled_with("accumulate: the other order of blocks", forward, "_accumulate_kernel", _span_and_run=_other_order),
    compiled_with("sum_ft_gradient: registers for one block an SM", backward, "_ft_gradient_kernel", resident=1),
]
CHOICES = {
    "caissa-15": [
        *OF_ANY_TABLE,
        *(compiled_with(f"update_ft: {k} blocks an SM", optimizer, "_update_ft_kernel", resident=k) for k in (2, 4)),
    ],
    "stockfish-19": [
        *OF_ANY_TABLE,
        *(_crowded_from(entries) for entries in (128, 1024)),
        compiled_with("update_threats: 1024 crowded blocks", listed_gradient, "_update_threats", CROWDED_BLOCKS=1024),
        compiled_with("update_threats: 2 blocks an SM", listed_gradient, "_update_threats", resident=2),
    ],
    "bullet-simple": [Choice("launches instead of a graph", _without_graphs)],
}


@contextmanager
def harness_under(choice: Choice, device: Device, inputs: Benchmark) -> Iterator[Harness]:
    """The device is its own, so that all its memory is free again afterwards."""
    with device, ExitStack() as stack:
        choice.trial(device, stack)
        yield Harness(device, inputs.model, inputs.batches)


def _rows(arguments: argparse.Namespace) -> Iterator[list[str]]:
    for arch, choices in CHOICES.items():
        inputs, present = Benchmark(settings_of(arguments).changed(arch=arch)), None
        # The present choices come last again, which shows how much the times wander.
        for choice in (as_it_is := Choice("as it is", lambda *_: None)), *choices, as_it_is:
            with harness_under(choice, open_device(arguments.device, None)[0], inputs) as harness:
                milliseconds = step_milliseconds(harness, arguments.seconds)
            present = present or milliseconds
            yield [arch, choice.subject, f"{milliseconds:.3f}", f"{milliseconds / present - 1:+.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    benchmark.add_measuring(parser)
    parser.set_defaults(device="cuda", seconds=0.3)
    print_table("net|choice|step, ms|change", _rows(parser.parse_args()))


if __name__ == "__main__":
    main()
