import subprocess
import uuid

import pytest

from service_harness import ADMIN, Server, program, small_bundle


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


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Three self-signed certificates, each its own authority."""
    directory = tmp_path_factory.mktemp("pem")
    for name in ("server", "client", "stranger"):
        command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        subprocess.run([program("openssl"), *command.split()], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture
def user():
    return uuid.uuid4().hex
