"""The same network and training step in PyTorch, as fast as its own operators allow.

The factorizer is folded and the table rounded once a step, outside autograd; one `embedding_bag` serves both
perspectives; positions are sorted by output bucket, so each subnet is one matrix product; AdamW is fused.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from cudatrainer.dataset.features import Examples
from cudatrainer.nets.listed_rows import rows_by_table
from cudatrainer.nets.model import FloatTensors, Model
from cudatrainer.optimizers import EPSILON
from kernels.formulas import JUST_UNDER_HALF
from kernels.links import Reading
from kernels.spec import BUCKET_ROWS, Tensor, Topology


class TorchBatch:
    """Prepared once and kept on the device, so the peer pays for no loading."""

    def __init__(self, examples: Examples, topology: Topology, device: str) -> None:
        order = np.argsort(examples.output_buckets, kind="stable")
        features, self.bags = examples.features[order], []  # each table's indices and offsets
        for table, rows in zip(topology.tables, rows_by_table(features, topology), strict=True):
            present = rows < table.rows
            bags = rows[present].astype(np.int64), np.cumsum([0, *present.sum(1)[:-1]])
            self.bags.append([torch.tensor(each, device=device) for each in bags])
        self.targets = torch.tensor(examples.targets[order], device=device)
        self.output_buckets = torch.tensor(examples.output_buckets[order].astype(np.int64), device=device)
        self.counts = np.bincount(examples.output_buckets, minlength=topology.output_buckets).tolist()


def _round_away(values: torch.Tensor) -> torch.Tensor:
    return values.add_(values.sign(), alpha=float(JUST_UNDER_HALF)).trunc_()


def _quantized(weights: torch.Tensor, scale: float) -> torch.Tensor:
    """Passes its gradient straight through."""
    return _round_away(weights.detach() * scale) / scale + (weights - weights.detach())


ACTIVATIONS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "none": lambda z, top: z,
    "ReLU": lambda z, top: z.relu(),
    "CReLU": lambda z, top: functional.hardtanh(z, 0, top),
    "SCReLU": lambda z, top: functional.hardtanh(z, 0, top).square(),
    "SqrReLU": lambda z, top: z.relu().square(),
    "pairwise": lambda z, top: torch.mul(*functional.hardtanh(z, 0, top).chunk(2, dim=1)),
    "square": lambda z, top: z.square().clamp(max=top),
    "hardSwish": lambda z, top: functional.hardswish(z),
}


def _inputs(readings: Sequence[Reading], sums: list[torch.Tensor]) -> torch.Tensor:
    count, terms = max(each.link.place + each.link.length for each in readings), []
    for link, top, gain, *_ in readings:
        z = sums[link.source] if gain == 1 else gain * sums[link.source]
        values = ACTIVATIONS[link.activation](
            z if link.length == z.shape[1] else z.narrow(1, link.first, link.length), top
        )
        values = values * z.narrow(1, link.first + link.gate, link.length) if link.gate else values
        values = values if link.sign > 0 else -values
        terms.append(
            values if link.length == count else functional.pad(values, (link.place, count - link.place - link.length))
        )
    return functools.reduce(torch.add, terms)


def _squared_error(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.mse_loss(logits.sigmoid(), targets, reduction="sum")


class TorchNetwork:
    def __init__(self, model: Model, device: str, rate: float = 1e-4, ft_decay: float = 0.0025) -> None:
        self._topology = topology = model.architecture.topology
        self._tensors = {
            name: torch.tensor(array, device=device, requires_grad=True) for name, array in model.weights.items()
        }
        *decaying, self._bias = (self._tensors[tensor.name] for tensor in topology.table_layers[0].tensors)
        self._buckets, self._factorizer = decaying[0], decaying[1] if topology.ft.is_factorized else None
        self._table = torch.empty_like(self._buckets[0], requires_grad=True)
        self._threats = [self._tensors[layer.weights.name] for layer in topology.table_layers[1:]]
        self._threat_tables = [torch.empty_like(each[0], requires_grad=True) for each in self._threats]
        others = [self._tensors[tensor.name] for layer in topology.layers[1:] for tensor in layer.tensors]
        groups = [{"params": decaying, "weight_decay": ft_decay}, {"params": [self._bias, *others], "weight_decay": 0}]
        self._optimizer = torch.optim.AdamW(groups, rate, eps=EPSILON, fused=True)

    def _forward_weights(self, tensor: Tensor) -> torch.Tensor:
        weights, is_rounded = self._tensors[tensor.name], self._topology.is_rounded and not tensor.quantization.is_float
        if (shared := self._tensors.get(tensor.name.replace(" ", " factorizer "))) is not None:
            weights = weights + shared
        return _quantized(weights, tensor.quantization.scale) if is_rounded else weights

    def _psqt(self, batch: TorchBatch) -> torch.Tensor | int:
        total: torch.Tensor | int = 0
        for layer, (rows, starts) in zip(self._topology.psqt_layers, batch.bags, strict=False):
            sums = functional.embedding_bag(
                rows, self._forward_weights(layer.weights).flatten(0, 1), starts, mode="sum"
            )
            total = total + (sums[::2] - sums[1::2]).gather(1, batch.output_buckets[:, None])[:, 0] / 2
        return total

    def backward(self, batch: TorchBatch, loss_of: Callable[..., torch.Tensor] = _squared_error) -> torch.Tensor:
        self._optimizer.zero_grad()
        self._table.grad = None
        topology, by_bucket = self._topology, (-1, BUCKET_ROWS, self._table.shape[1])
        # Sums of whole numbers are exact, so a rounded net's gates agree with the integer kernels'.
        one = topology.ft.weights.scale if topology.is_rounded else 1
        with torch.no_grad():
            shared = 0 if self._factorizer is None else self._factorizer
            torch.add(self._buckets.view(by_bucket), shared, out=self._table.view(by_bucket))
            bias = self._bias[0] * one
            if topology.is_rounded:
                _round_away(self._table.mul_(one))
                _round_away(bias)
            for weights, table in zip(self._threats, self._threat_tables, strict=True):
                table.grad = None
                torch.mul(weights[0], one, out=table)
                if topology.is_rounded:
                    _round_away(table)
        tables = zip((self._table, *self._threat_tables), batch.bags, strict=True)
        sums, *more = (functional.embedding_bag(rows, table, starts, mode="sum") for table, (rows, starts) in tables)
        sums = functools.reduce(torch.Tensor.add_, more, sums)
        inputs = ACTIVATIONS[topology.activation](sums.add_(bias.requires_grad_()), one * topology.top)
        inputs = inputs.view(len(batch.targets), -1)
        inputs = inputs if topology.perspectives == 2 else inputs[:, : topology.neurons]
        if topology.is_rounded and topology.shift:
            inputs = inputs - inputs.detach() % 2**topology.shift

        layers, logits = [list(map(self._forward_weights, layer.tensors)) for layer in topology.dense_layers], []
        # A split into one piece would still copy its gradient.
        for output_bucket, values in enumerate(inputs.split(batch.counts) if topology.output_buckets > 1 else [inputs]):
            unit, layer_sums = topology.l1_scales.gain / (topology.activation_scale if topology.is_rounded else 1), []
            for readings, (weights, biases) in zip(topology.readings, layers, strict=True):
                layer_sums.append(torch.addmm(biases[output_bucket], values, weights[output_bucket], alpha=unit))
                values, unit = _inputs(readings, layer_sums), 1
            logits.append(values)
        loss = loss_of(torch.cat(logits)[:, 0] + self._psqt(batch), batch.targets)
        loss.backward()
        table_gradient = self._table.grad.mul_(one) if topology.is_rounded else self._table.grad
        self._buckets.grad, self._bias.grad = table_gradient[None], bias.grad[None] * one
        for weights, table in zip(self._threats, self._threat_tables, strict=True):
            weights.grad = (table.grad.mul_(one) if topology.is_rounded else table.grad)[None]
        if self._factorizer is not None:
            self._factorizer.grad = table_gradient.view(by_bucket).sum(0, keepdim=True)
        return loss.detach()

    def step(self, batch: TorchBatch) -> torch.Tensor:
        loss = self.backward(batch)
        self._optimizer.step()
        with torch.no_grad():
            for tensor in self._topology.tensors:
                self._tensors[tensor.name].clamp_(-tensor.quantization.clip, tensor.quantization.clip)
        return loss

    def gradients(self) -> FloatTensors:
        """The gradients that the last backward pass has left."""
        return {name: tensor.grad.cpu().numpy() for name, tensor in self._tensors.items() if tensor.grad is not None}
