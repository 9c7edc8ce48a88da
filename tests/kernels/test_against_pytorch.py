"""The losses, rules and schedules against PyTorch's autograd, optimizers and schedulers."""

import numpy as np
import pytest

from cudatrainer import Settings
from cudatrainer.diagnostics.checks import GRADIENT_LIMIT
from cudatrainer.diagnostics.harness import Harness, lively_model, random_examples, small_architecture
from cudatrainer.diagnostics.reference import relative_error
from cudatrainer.nets.model import AVERAGE
from cudatrainer.optimizers import as_trained
from cudatrainer.training.objective import optimizer_of
from cudatrainer.training.schedule import learning_rate
from tests.own_architectures import OTHERS

torch = pytest.importorskip("torch", reason="PyTorch is too large for the test extra; install the extra benchmark")

SMALL, POSITIONS, RATE = small_architecture(32, buckets=2, variants=2), 64, 1e-3


def power_loss(architecture, logits, targets):
    return (logits.sigmoid() - targets).abs().pow(2.6).sum()


def nnue_pytorchs_loss(architecture, logits, targets):
    score = architecture.eval_scale * logits
    expected = (1 + ((score - 270) / 340).sigmoid() - ((-score - 270) / 340).sigmoid()) / 2
    return (expected - targets).abs().pow(2.5).sum()


@pytest.mark.parametrize("architecture", [SMALL, OTHERS["bullet-simple"]], ids=["three layers", "one"])
@pytest.mark.parametrize(
    ("flags", "loss"), [({"loss_power": 2.6}, power_loss), ({"loss": "nnue-pytorch"}, nnue_pytorchs_loss)]
)
def test_a_losss_gradients_are_autograds(device, architecture, flags, loss):
    from benchmarks.pytorch_network import TorchBatch, TorchNetwork

    model, examples = lively_model(architecture), random_examples(architecture, POSITIONS)
    recipe = optimizer_of(Settings(arch=None if architecture is SMALL else architecture.name, **flags))
    harness, peer = Harness(device, model, [examples], recipe), TorchNetwork(model, "cpu")
    harness.train(1)
    peer.backward(TorchBatch(examples, architecture.topology, "cpu"), lambda *pair: loss(architecture, *pair))
    for name, found in harness.first_gradients().items():
        assert relative_error(found, peer.gradients()[name]) < GRADIENT_LIMIT, name


@pytest.mark.parametrize("rule", ["adamw", "bullet-adamw", "ranger"])
def test_a_rule_moves_the_weights_as_torch_optim_does(device, rule):
    """Both get the device's gradients. PyTorch's RAdam decays by the plain rate, so Ranger goes without decay here."""
    decay = 0 if rule == "ranger" else 0.5
    flags = {"tensor_rates": "L1=3,FT.weights=0.25", "tensor_decays": {"all": decay}, "tensor_clips": "L2.weights=0.4"}
    recipe, before = optimizer_of(Settings(optimizer=rule, average_from=0, **flags)), lively_model(SMALL)
    before = as_trained(before, recipe)
    harness, start = Harness(device, before, [random_examples(SMALL, POSITIONS)], recipe), before.weights
    module = torch.nn.ParameterDict({name: torch.tensor(each, dtype=torch.float64) for name, each in start.items()})
    groups = [{"params": [each], "lr": RATE * recipe.rates.get(name, 1)} for name, each in module.items()]
    optimizer = (torch.optim.RAdam if rule == "ranger" else torch.optim.AdamW)(groups, weight_decay=decay)
    slow, average = (
        {name: each.detach().clone() for name, each in module.items()},
        torch.optim.swa_utils.AveragedModel(module),
    )

    for t in range(1, 15):
        harness.train(1, RATE)
        harness.network.add_to_average()
        after = harness.network.read_model()
        for name, each in module.items():
            gradient = (after.first_moments[name].astype(np.float64) - 0.9 * before.first_moments[name]) / 0.1
            each.grad = torch.tensor(gradient / (1 if rule == "adamw" else POSITIONS))
            if rule == "bullet-adamw" and t == 1:  # so late a step has no bias to correct
                zeros = {moment: torch.zeros_like(each) for moment in ("exp_avg", "exp_avg_sq")}
                optimizer.state[each] = zeros | {"step": torch.tensor(1e6)}
        optimizer.step()
        for tensor in SMALL.topology.tensors:
            weights, clip = module[tensor.name].data, recipe.clips.get(tensor.name, tensor.quantization.clip)
            weights.clamp_(-clip, clip)
            if rule == "ranger" and t % 6 == 0:
                weights.copy_(slow[tensor.name].lerp_(weights, 0.5))
        average.update_parameters(module)
        before = after

    for found, expected in ((after.weights, module), (after.extras[AVERAGE], average.module)):
        for name, first in start.items():
            assert relative_error(found[name] - first, expected[name].detach().numpy() - first) < 5e-3, name


@pytest.mark.parametrize(
    ("schedule", "scheduler", "arguments"),
    [
        ("cosine", "CosineAnnealingLR", {"T_max": 20, "eta_min": 1e-5}),
        ("linear", "LinearLR", {"start_factor": 1, "end_factor": 0.01, "total_iters": 20}),
        ("exponential", "ExponentialLR", {"gamma": 0.01 ** (1 / 20)}),
        ("step", "StepLR", {"step_size": 6, "gamma": 0.3}),
        ("constant", "ConstantLR", {"factor": 1}),
    ],
)
def test_a_schedule_is_torchs(schedule, scheduler, arguments):
    settings = Settings(lr=RATE, end_lr=1e-5, lr_schedule=schedule, lr_step="6K", lr_gamma=0.3, training_length="20K")
    optimizer = torch.optim.SGD([torch.zeros(1)], RATE)
    peer = getattr(torch.optim.lr_scheduler, scheduler)(optimizer, **arguments)
    for iteration in range(21):
        assert learning_rate(settings, 1000 * iteration, iteration, 0) == pytest.approx(peer.get_last_lr()[0])
        optimizer.step()
        peer.step()
