from contextlib import closing

import pytest

from ckv_store.base import open_store


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(directory):
    with closing(open_store(directory)) as opened:
        yield opened
