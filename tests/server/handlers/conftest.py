"""The API's tests run over both transports."""

import pytest

from service_harness import ADMIN, Server


@pytest.fixture(params=["grpc", "http"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def server(bundle_path, store_path):
    with Server(bundle_path, store_path, "--admin-token", ADMIN, "--http-port", 0) as running:
        yield running


@pytest.fixture
def client(server, transport):
    return server.client(transport, token=ADMIN)
