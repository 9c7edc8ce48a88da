import numpy as np
import pytest

from cudatrainer.board.records import as_fields
from cudatrainer.dataset.damage import DamageReport
from cudatrainer.dataset.files import DataSet
from cudatrainer.dataset.filters import SkipRules
from cudatrainer.dataset.mix import Mix
from cudatrainer.dataset.order import permute
from cudatrainer.dataset.sampler import Sampler
from cudatrainer.dataset.windows import WINDOW_RECORDS
from tests.dataset.positions import records_of

SIZES = [1, 5000, 2 * WINDOW_RECORDS + 77]
TOTAL = sum(SIZES)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Every record passes the rules, and carries its number."""
    folder, numbers = tmp_path_factory.mktemp("data"), np.arange(TOTAL)
    records = records_of(count=TOTAL, score=numbers % 1000, fullmove=numbers // 1000)
    for index, part in enumerate(np.split(records, np.cumsum(SIZES)[:-1])):
        part.tofile(folder / f"{index}.dat")
    return DataSet([folder])


def sampler_of(data, key=1, **options):
    return Sampler(Mix(data), SkipRules.of(), key, DamageReport(), **options)


def take(sampler, count):
    fields = as_fields(np.concatenate(sampler.take(count)))
    return fields["fullmove"].astype(int) * 1000 + fields["score"]


def test_each_pass_sees_every_record_once_in_a_new_order(data):
    with sampler_of(data) as sampler:
        first, second = take(sampler, TOTAL), take(sampler, TOTAL)
        assert sampler.passes_before(sampler.cursor) == 2
    np.testing.assert_array_equal(np.sort([first, second]), [np.arange(TOTAL)] * 2)
    assert np.mean(first == second) < 0.001
    assert len(set(first[:1000] // 4096)) > 30, "a batch mixes many blocks"


def test_the_stream_depends_on_the_key_and_the_cursor_alone(data):
    with sampler_of(data) as sampler:
        take(sampler, 200001)
        cursor, expected = sampler.cursor, take(sampler, TOTAL)
    with sampler_of(data, threads=3, cursor=cursor) as sampler:
        np.testing.assert_array_equal(np.concatenate([take(sampler, 7), take(sampler, TOTAL - 7)]), expected)
    with sampler_of(data, key=2, cursor=cursor) as sampler:
        assert np.mean(take(sampler, TOTAL) == expected) < 0.001


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_permute_is_a_permutation(count):
    assert sorted(permute(index, count, 5) for index in range(count)) == list(range(count))
