"""What PyTorch's autograd, optimizers and schedulers make of some fixed cases.

`python -m tests.kernels.pytorch_values` stores the values, so that the tests need no PyTorch.
"""

import json

import numpy as np

from cudatrainer import Settings
from cudatrainer.diagnostics.harness import lively_model, random_examples, small_architecture
from cudatrainer.nets.presets import PRESETS
from cudatrainer.optimizers import as_trained
from cudatrainer.training.objective import optimizer_of
from tests.own_architectures import OTHERS, STACKS
from tests.support import GOLDEN

STORED = GOLDEN / "pytorch.json"
SMALL, POSITIONS, RATE, STEPS = small_architecture(32, buckets=2, output_buckets=2), 64, 1e-3, 14


def sketches(tensors):
    """Eight random projections of each tensor. They differ by about as much as two tensors do."""
    directions = {name: np.random.default_rng(1).normal(size=(8, np.size(each))) for name, each in tensors.items()}
    return {name: (directions[name] @ np.ravel(each)).tolist() for name, each in tensors.items()}


def squared_error(scale, logits, targets):
    return (logits.sigmoid() - targets).square().sum()


def power_loss(scale, logits, targets):
    return (logits.sigmoid() - targets).abs().pow(2.6).sum()


def nnue_pytorchs_loss(scale, logits, targets):
    score = scale * logits
    expected = (1 + ((score - 270) / 340).sigmoid() - ((-score - 270) / 340).sigmoid()) / 2
    return (expected - targets).abs().pow(2.5).sum()


# The net, the settings that choose the loss, and the same loss for PyTorch.
GRADIENT_CASES = {
    f"{name}, {loss.__name__}": (architecture, {"arch": arch} | flags, loss)
    for name, architecture, arch in (("three layers", SMALL, None), ("one", OTHERS["bullet-simple"], "bullet-simple"))
    for flags, loss in (({"loss_power": 2.6}, power_loss), ({"loss": "nnue-pytorch"}, nnue_pytorchs_loss))
} | {name: (architecture, {}, squared_error) for name, architecture in STACKS.items()}
GRADIENT_CASES |= {
    name: (PRESETS[name].with_width(32), {"arch": name, "loss": "nnue-pytorch"}, nnue_pytorchs_loss)
    for name in ("stockfish-15.1", "stockfish-18", "stockfish-19")
}
RULES = "adamw", "bullet-adamw", "ranger"
SCHEDULERS = {
    "cosine": ("CosineAnnealingLR", {"T_max": 20, "eta_min": 1e-5}),
    "linear": ("LinearLR", {"start_factor": 1, "end_factor": 0.01, "total_iters": 20}),
    "exponential": ("ExponentialLR", {"gamma": 0.01 ** (1 / 20)}),
    "step": ("StepLR", {"step_size": 6, "gamma": 0.3}),
    "constant": ("ConstantLR", {"factor": 1}),
}


def autograd(architecture, _, loss):
    from benchmarks.pytorch_network import TorchBatch, TorchNetwork

    peer, examples = TorchNetwork(lively_model(architecture), "cpu"), random_examples(architecture, POSITIONS)
    peer.backward(
        TorchBatch(examples, architecture.topology, "cpu"), lambda *pair: loss(architecture.eval_scale, *pair)
    )
    return sketches(peer.gradients())


def rule_case(rule):
    """A recipe, a model, and each step's gradients. PyTorch's RAdam decays by the plain rate, so Ranger has none."""
    flags = {"tensor_rates": "L1=3,FT.weights=0.25", "tensor_clips": "L2.weights=0.4"}
    recipe = optimizer_of(Settings(optimizer=rule, tensor_decays={"all": 0 if rule == "ranger" else 0.5}, **flags))
    model, random = as_trained(lively_model(SMALL), recipe), np.random.default_rng(2)
    shapes = {name: each.shape for name, each in model.weights.items()}
    return recipe, model, [{name: random.normal(0.1, 1, shapes[name]) for name in shapes} for _ in range(STEPS)]


def moves(torch, rule):
    recipe, model, steps = rule_case(rule)
    own, slow = ({name: torch.tensor(each).double() for name, each in model.weights.items()} for _ in range(2))
    groups = [{"params": [each], "lr": RATE * recipe.rates.get(name, 1)} for name, each in own.items()]
    optimizer = torch.optim.RAdam(groups) if rule == "ranger" else torch.optim.AdamW(groups, weight_decay=0.5)
    for each in own.values() if rule == "bullet-adamw" else ():  # so late a step has no bias to correct
        zeros = {moment: torch.zeros_like(each) for moment in ("exp_avg", "exp_avg_sq")}
        optimizer.state[each] = zeros | {"step": torch.tensor(1e6)}
    for t, gradients in enumerate(steps, 1):
        for name, each in own.items():
            each.grad = torch.tensor(gradients[name] / (1 if rule == "adamw" else POSITIONS))
        optimizer.step()
        for tensor in SMALL.topology.tensors:
            clip = recipe.clips.get(tensor.name, tensor.quantization.clip)
            own[tensor.name].clamp_(-clip, clip)
            if rule == "ranger" and t % 6 == 0:
                own[tensor.name].copy_(slow[tensor.name].lerp_(own[tensor.name], 0.5))
    return sketches({name: each.numpy() - model.weights[name] for name, each in own.items()})


def rates(torch, scheduler, arguments):
    optimizer, found = torch.optim.SGD([torch.zeros(1)], RATE), []
    peer = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, **arguments)
    for _ in range(21):
        found += peer.get_last_lr()
        optimizer.step()
        peer.step()
    return found


def computed():
    import torch

    values = {case: autograd(*GRADIENT_CASES[case]) for case in GRADIENT_CASES}
    values |= {rule: moves(torch, rule) for rule in RULES}
    return values | {"rates": {schedule: rates(torch, *SCHEDULERS[schedule]) for schedule in SCHEDULERS}}


if __name__ == "__main__":
    shortened = json.loads(json.dumps(computed()), parse_float=lambda text: float(f"{float(text):.9g}"))
    STORED.write_text(json.dumps(shortened).replace("}, ", "},\n") + "\n")
