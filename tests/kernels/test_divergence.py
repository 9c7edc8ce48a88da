"""A NaN ends a run alike on every device, wherever it arises."""

from dataclasses import replace

import numpy as np
import pytest

from cudatrainer.diagnostics.harness import Harness, lively_model
from cudatrainer.nets.listed_rows import rows_by_table
from cudatrainer.nets.presets import PRESETS
from tests.own_architectures import OWN
from tests.support import sample_examples

NETS = {"bytes": PRESETS["threats"].with_width(32), "floats": OWN["simple-with-threats"]}


@pytest.mark.parametrize("name", NETS)
def test_a_nan_delta_reaches_every_row_of_its_position(device, name):
    model, examples = lively_model(NETS[name]), sample_examples(300, architecture=NETS[name])
    harness = Harness(device, model, [examples])
    harness.train(1)
    assert not harness.network.has_diverged()

    examples.targets[spoilt := (examples.features[:, 0] < examples.features.max()).sum(axis=1).argmax()] = np.nan
    harness = Harness(device, model, [examples])
    harness.train(1)
    assert harness.network.has_diverged()
    topology, moments = model.architecture.topology, harness.network.read_model().second_moments
    for table, rows in zip(topology.tables, rows_by_table(examples.features[[spoilt]], topology), strict=True):
        own = moments[f"{table.name} weights"][0, rows[rows < table.rows]]
        assert len(own) > 20 and not np.isfinite(own).all(axis=1).any(), table.name


def test_a_gradient_can_overflow_while_the_loss_is_finite(device):
    model, examples = lively_model(NETS["bytes"]), sample_examples(300, architecture=NETS["bytes"])
    moments = {name: np.zeros_like(values) for name, values in model.weights.items()}
    moments["L2 weights"][0, 0, 0] = np.inf
    harness = Harness(device, replace(model, second_moments=moments), [examples])
    assert np.isfinite(harness.train(3).squared_error) and harness.network.has_diverged()
