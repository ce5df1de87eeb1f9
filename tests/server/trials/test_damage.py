"""Real servers on damaged files. tests/store/test_damage.py has every file of the store in every way."""

import shutil
from contextlib import suppress

import pytest

from collectivekv import ClientError, Event
from damage import DAMAGES, fill_page, pages
from service_harness import ADMIN, NotStarted, Server, events_of, eventually, refused, scored, small_bundle

pytestmark = pytest.mark.long

SPOILING = [name for name in DAMAGES if name != "read-only"]


def test_a_server_whose_store_vanishes_refuses_writes_and_is_unready(bundle_path, tmp_path):
    with Server(bundle_path, tmp_path / "store") as server:
        server.client().ingest(events_of(range(3), "u"))
        shutil.rmtree(tmp_path / "store")
        refused("UNAVAILABLE", server.client().ingest, events_of(range(31), "u"), match="was removed")
        eventually(lambda: server.get("/readyz")[0] == 503)
        assert server.get("/livez")[0] == 200 and "was removed" in server.log
    assert not (tmp_path / "store").exists()


def test_a_damaged_cache_is_discarded_and_a_truncated_store_refused(bundle_path, tmp_path):
    with Server(bundle_path, tmp_path) as server:
        assert "a new, empty one was made" in server.log
        before = [server.client().recommend(user, events=events_of(range(50))) for user in "uv"]
    fill_page(tmp_path / "codes.sqlite", 1, 0xFF)
    with Server(bundle_path, tmp_path) as server:
        assert server.client().delete_user("u")
        assert scored(server.client().recommend("v")) == pytest.approx(scored(before[1]), abs=1e-5)
        assert (
            server.get("/readyz")[0] == 200 and "discarding" in server.log and "new, empty" not in server.log
        )
    DAMAGES["emptied"](tmp_path / "events.sqlite")
    with pytest.raises(NotStarted, match=r"events\.sqlite: it has been cut to 0 bytes"):
        Server(bundle_path, tmp_path)


def test_a_damaged_page_fails_its_readers_every_write_and_the_probe(bundle_path, tmp_path):
    with Server(bundle_path, tmp_path) as server:
        server.client().ingest(events_of([1] * 1000, "u"))
    for page in range(pages(tmp_path / "events.sqlite") // 2, pages(tmp_path / "events.sqlite")):
        fill_page(tmp_path / "events.sqlite", page, 0xFF)
    with Server(bundle_path, tmp_path) as server:
        refused("UNAVAILABLE", server.client().recommend, "u", match="damaged")
        refused("UNAVAILABLE", server.client().ingest, events_of([1], "other"), match="restore a backup")
        eventually(lambda: server.get("/readyz")[0] == 503)


@pytest.mark.parametrize("damage", ["emptied", "zeroed", "first-page-flipped"])
def test_a_damaged_log_index_costs_a_restart_at_most(bundle_path, tmp_path, damage):
    server, acknowledged = Server(bundle_path, tmp_path), set()
    try:
        for number in range(20):
            if number == 10:
                for index in tmp_path.glob("*-shm"):
                    DAMAGES[damage](index)
            with suppress(ClientError):
                server.client().ingest([Event(user_id="u", item_id=str(number))])
                acknowledged.add(str(number))
    finally:
        server.kill()
    with Server(bundle_path, tmp_path) as server:
        assert {event.item_id for event in server.client().get_history("u").events} >= acknowledged
    assert len(acknowledged) >= 10


def test_no_damaged_bundle_or_copy_of_one_is_served(tmp_path):
    first, second = small_bundle(0), small_bundle(1)
    first.save(named := tmp_path / "models" / "first")
    with Server(named, tmp_path / "store", "--admin-token", ADMIN) as server:
        client = server.client(token=ADMIN)
        for name in ("bundle.json", "items.json", "weights.safetensors"):
            for damage in SPOILING:
                second.save(named.with_name("second"))
                DAMAGES[damage](named.with_name("second") / name)
                refused("INVALID_ARGUMENT", client.load_model, "second", match=r"damaged|has no|cannot read")
        second.save(named.with_name("second"))
        client.load_model("second")
        before = client.recommend("u", events=events_of(range(50)))
        good = (copy := tmp_path / "store" / "models" / first.version).read_bytes()
        for damage in SPOILING:
            copy.write_bytes(good)
            DAMAGES[damage](copy)
            refused("FAILED_PRECONDITION", client.rollback_model, match=r"damaged|no copy")
        shutil.rmtree(named.with_name("second"))  # What is being served is in memory.
        assert scored(client.recommend("v", events=events_of(range(50)))) == scored(before)
    DAMAGES["halved"](copy.with_name(second.version))
    with pytest.raises(NotStarted, match=r"copy of model .* is damaged; pass --forget-swaps"):
        Server(named, tmp_path / "store")
    DAMAGES["middle-page-flipped"](named / "weights.safetensors")
    with pytest.raises(NotStarted, match="does not match its checksum"):
        Server(named, tmp_path / "store", "--forget-swaps")
