"""The same network and training step in PyTorch, as fast as its own operators allow.

The factorizer is folded and the table quantized once a step, outside autograd; one `embedding_bag` serves both
perspectives; positions are sorted by variant, so each subnet is one matrix product; AdamW is fused.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from cudatrainer.dataset.features import Examples
from cudatrainer.model import Model, shape_of
from kernels.common import ADAM_EPSILON, BUCKET_ROWS, FACTORIZER_CLIP, FT, FT_SCALE, JUST_UNDER_HALF, SPECS, Shape


class TorchBatch:
    """Prepared once and kept on the device, so the peer pays for no loading."""

    def __init__(self, examples: Examples, shape: Shape, device: str) -> None:
        order = np.argsort(examples.variants, kind="stable")
        lists = examples.features[order].reshape(2 * len(order), -1)
        present = lists != shape.padding
        self.indices = torch.tensor(lists[present].astype(np.int64), device=device)
        self.offsets = torch.tensor(np.cumsum([0, *present.sum(1)[:-1]]), device=device)
        self.targets = torch.tensor(examples.targets[order], device=device)
        self.counts = np.bincount(examples.variants, minlength=shape.variants).tolist()


def _round_away(values: torch.Tensor) -> torch.Tensor:
    return values.add_(values.sign(), alpha=float(JUST_UNDER_HALF)).trunc_()


def _quantized(weights: torch.Tensor, scale: float) -> torch.Tensor:
    """Passes its gradient straight through."""
    return _round_away(weights.detach() * scale) / scale + (weights - weights.detach())


class TorchNetwork:
    def __init__(self, model: Model, device: str, rate: float = 1e-4, ft_decay: float = 0.0025) -> None:
        inputs, ft = shape_of(model).inputs, model.ft.weights[0]

        def parameter(array: NDArray[np.float32]) -> torch.Tensor:
            return torch.tensor(array, device=device, requires_grad=True)

        self._buckets, self._factorizer, self._bias = map(parameter, (ft[:inputs], ft[inputs:-1], ft[-1]))
        self._dense = [(parameter(layer.weights[:, :-1]), parameter(layer.weights[:, -1:])) for layer in model[1:]]
        self._table = torch.empty_like(self._buckets, requires_grad=True)
        groups = [
            {"params": [self._buckets, self._factorizer], "weight_decay": ft_decay},
            {"params": [self._bias, *(p for layer in self._dense for p in layer)], "weight_decay": 0},
        ]
        self._optimizer = torch.optim.AdamW(groups, rate, eps=ADAM_EPSILON, fused=True)

    def backward(self, batch: TorchBatch) -> torch.Tensor:
        self._optimizer.zero_grad()
        self._table.grad = None
        by_bucket = -1, BUCKET_ROWS, self._table.shape[1]
        with torch.no_grad():
            torch.add(self._buckets.view(by_bucket), self._factorizer, out=self._table.view(by_bucket))
            _round_away(self._table.mul_(FT_SCALE))
        # Sums of whole numbers are exact, so the gates agree with the integer kernels'.
        bias = _round_away(self._bias.detach() * FT_SCALE).requires_grad_()
        sums = functional.embedding_bag(batch.indices, self._table, batch.offsets, mode="sum").add_(bias)
        firsts, seconds = functional.hardtanh(sums, 0, FT_SCALE).chunk(2, dim=1)
        products = (firsts * seconds).view(len(batch.targets), -1)

        (w1, b1), (w2, b2), (w3, b3) = (
            (_quantized(weights, spec.weight_scale), _quantized(biases, spec.bias_scale))
            for spec, (weights, biases) in zip(SPECS[1:], self._dense, strict=True)
        )
        logits = []
        for variant, x in enumerate(products.split(batch.counts)):
            h1 = functional.hardtanh(torch.addmm(b1[variant], x, w1[variant], alpha=FT_SCALE**-2), 0, 1)
            h2 = functional.hardtanh(torch.addmm(b2[variant], h1, w2[variant]), 0, 1)
            logits.append(torch.addmm(b3[variant], h2, w3[variant]))
        loss = functional.mse_loss(torch.cat(logits)[:, 0].sigmoid(), batch.targets, reduction="sum")
        loss.backward()
        self._buckets.grad, self._bias.grad = self._table.grad.mul_(FT_SCALE), bias.grad * FT_SCALE
        self._factorizer.grad = self._buckets.grad.view(by_bucket).sum(0)
        return loss.detach()

    def step(self, batch: TorchBatch) -> torch.Tensor:
        loss = self.backward(batch)
        self._optimizer.step()
        clips = [(self._buckets, FT.weight_clip), (self._factorizer, FACTORIZER_CLIP), (self._bias, FT.bias_clip)]
        for spec, (weights, biases) in zip(SPECS[1:], self._dense, strict=True):
            clips += [(weights, spec.weight_clip), (biases, spec.bias_clip)]
        with torch.no_grad():
            for tensor, clip in clips:
                tensor.clamp_(-clip, clip)
        return loss

    def gradients(self) -> list[NDArray[np.float32]]:
        """Of the last backward pass, shaped like the masters."""
        ft = torch.cat([self._buckets.grad, self._factorizer.grad, self._bias.grad[None]])[None]
        dense = (torch.cat([weights.grad, biases.grad], dim=1) for weights, biases in self._dense)
        return [gradient.cpu().numpy() for gradient in (ft, *dense)]
