"""The same network and training step in PyTorch, as fast as its own operators allow.

The factorizer is folded and the table quantized once a step, outside autograd; one `embedding_bag` serves both
perspectives; positions are sorted by variant, so each subnet is one matrix product; AdamW is fused.
"""

import numpy as np
import torch
from torch.nn import functional

from cudatrainer.dataset.features import Examples
from cudatrainer.nets.model import FloatTensors, Model
from kernels.formulas import ADAM_EPSILON, JUST_UNDER_HALF
from kernels.spec import BUCKET_ROWS, Topology


class TorchBatch:
    """Prepared once and kept on the device, so the peer pays for no loading."""

    def __init__(self, examples: Examples, topology: Topology, device: str) -> None:
        order = np.argsort(examples.variants, kind="stable")
        lists = examples.features[order].reshape(2 * len(order), -1)
        present = lists != topology.ft.padding
        self.indices = torch.tensor(lists[present].astype(np.int64), device=device)
        self.offsets = torch.tensor(np.cumsum([0, *present.sum(1)[:-1]]), device=device)
        self.targets = torch.tensor(examples.targets[order], device=device)
        self.counts = np.bincount(examples.variants, minlength=topology.variants).tolist()


def _round_away(values: torch.Tensor) -> torch.Tensor:
    return values.add_(values.sign(), alpha=float(JUST_UNDER_HALF)).trunc_()


def _quantized(weights: torch.Tensor, scale: float) -> torch.Tensor:
    """Passes its gradient straight through."""
    return _round_away(weights.detach() * scale) / scale + (weights - weights.detach())


class TorchNetwork:
    def __init__(self, model: Model, device: str, rate: float = 1e-4, ft_decay: float = 0.0025) -> None:
        self._topology = topology = model.architecture.topology
        self._tensors = {
            name: torch.tensor(array, device=device, requires_grad=True) for name, array in model.weights.items()
        }
        self._buckets, self._factorizer, self._bias = (self._tensors[t.name] for t in topology.table_layers[0].tensors)
        self._table = torch.empty_like(self._buckets[0], requires_grad=True)
        dense = [self._tensors[tensor.name] for layer in topology.dense_layers for tensor in layer.tensors]
        groups = [
            {"params": [self._buckets, self._factorizer], "weight_decay": ft_decay},
            {"params": [self._bias, *dense], "weight_decay": 0},
        ]
        self._optimizer = torch.optim.AdamW(groups, rate, eps=float(ADAM_EPSILON), fused=True)

    def backward(self, batch: TorchBatch) -> torch.Tensor:
        self._optimizer.zero_grad()
        self._table.grad = None
        by_bucket, ft = (-1, BUCKET_ROWS, self._table.shape[1]), self._topology.ft
        scale = ft.weights.scale
        with torch.no_grad():
            shared = self._factorizer if ft.is_factorized else 0
            torch.add(self._buckets.view(by_bucket), shared, out=self._table.view(by_bucket))
            _round_away(self._table.mul_(scale))
        # Sums of whole numbers are exact, so the gates agree with the integer kernels'.
        bias = _round_away(self._bias.detach()[0] * scale).requires_grad_()
        sums = functional.embedding_bag(batch.indices, self._table, batch.offsets, mode="sum").add_(bias)
        firsts, seconds = functional.hardtanh(sums, 0, scale).chunk(2, dim=1)
        products = (firsts * seconds).view(len(batch.targets), -1)

        (w1, b1), (w2, b2), (w3, b3) = (
            [_quantized(self._tensors[tensor.name], tensor.quantization.scale) for tensor in layer.tensors]
            for layer in self._topology.dense_layers
        )
        logits = []
        for variant, x in enumerate(products.split(batch.counts)):
            h1 = functional.hardtanh(torch.addmm(b1[variant], x, w1[variant], alpha=scale**-2), 0, 1)
            h2 = functional.hardtanh(torch.addmm(b2[variant], h1, w2[variant]), 0, 1)
            logits.append(torch.addmm(b3[variant], h2, w3[variant]))
        loss = functional.mse_loss(torch.cat(logits)[:, 0].sigmoid(), batch.targets, reduction="sum")
        loss.backward()
        self._buckets.grad, self._bias.grad = self._table.grad.mul_(scale)[None], bias.grad[None] * scale
        if ft.is_factorized:
            self._factorizer.grad = self._buckets.grad.view(by_bucket).sum(0, keepdim=True)
        return loss.detach()

    def step(self, batch: TorchBatch) -> torch.Tensor:
        loss = self.backward(batch)
        self._optimizer.step()
        with torch.no_grad():
            for tensor in self._topology.tensors:
                self._tensors[tensor.name].clamp_(-tensor.quantization.clip, tensor.quantization.clip)
        return loss

    def gradients(self) -> FloatTensors:
        """Of the last backward pass."""
        return {name: tensor.grad.cpu().numpy() for name, tensor in self._tensors.items() if tensor.grad is not None}
