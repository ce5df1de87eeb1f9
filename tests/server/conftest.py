import uuid

import pytest

from service_harness import ADMIN, Server, small_bundle


@pytest.fixture(scope="session")
def bundle():
    return small_bundle()


@pytest.fixture(scope="session")
def bundle_path(bundle, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "bundle"
    bundle.save(path)
    return path


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    """The store of `server`."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(bundle_path, store_path):
    with Server(bundle_path, store_path, "--admin-token", ADMIN) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client(token=ADMIN)


@pytest.fixture
def user():
    return uuid.uuid4().hex
