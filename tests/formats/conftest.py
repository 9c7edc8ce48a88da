import pytest

from tests.formats.patterned import unpack_fixtures


@pytest.fixture
def files(tmp_path):
    return unpack_fixtures(tmp_path)
