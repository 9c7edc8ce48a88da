"""What the tests share that search for faults by themselves."""

import os

import pytest

hypothesis = pytest.importorskip("hypothesis", reason="hypothesis is not installed; the extra test has it")

# CI repeats one short search. A larger factor makes it so many times as long, and follows --hypothesis-seed.
FACTOR = int(os.environ.get("SEARCH_FACTOR", "1"))


def search(examples, **more):
    return hypothesis.settings(
        max_examples=examples * FACTOR,
        derandomize=FACTOR == 1,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        **more,
    )
