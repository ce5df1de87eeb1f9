"""Which store a server starts on."""

from contextlib import ExitStack

import pytest

from ckv_store.base import open_store
from service_harness import NotStarted, Server
from valkey_harness import Valkey, fresh


@pytest.fixture(params=["sqlite", "valkey"])
def location(request, tmp_path):
    with ExitStack() as stack:
        yield tmp_path / "typo" if request.param == "sqlite" else fresh(stack.enter_context(Valkey()).url)


def test_a_required_store_is_never_made(bundle_path, location, tmp_path):
    for _ in range(2):
        with pytest.raises(NotStarted, match=r"not a store|no store"):
            Server(bundle_path, location, env={"CKV_REQUIRE_STORE": "true"})
    assert not (tmp_path / "typo").exists()
    open_store(location).close()
    with Server(bundle_path, location, "--require-store") as server:
        assert server.client().recommend("u").source == "popular"
