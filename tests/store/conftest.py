from contextlib import closing

import pytest

from ckv_store.base import open_store
from valkey_harness import Cluster, Valkey


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def location(directory):
    return directory


@pytest.fixture
def store(location):
    with closing(open_store(location)) as opened:
        yield opened


@pytest.fixture(scope="module")
def standalone():
    with Valkey() as server:
        yield server


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as servers:
        yield servers


@pytest.fixture(scope="module")
def redis():
    with Valkey("redis-server") as server:
        yield server
