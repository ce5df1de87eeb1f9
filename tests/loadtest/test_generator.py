import asyncio
import statistics
import time
from collections import Counter
from itertools import islice

import pytest

from ckv_loadtest import session
from ckv_loadtest.bench.servers import full_window_histories
from ckv_loadtest.generator import offer, search_rate
from ckv_loadtest.report import Report, _measurable
from ckv_loadtest.tally import Tally
from ckv_loadtest.traffic import Traffic
from ckv_models.config import ModelConfig
from ckv_store.events import RESERVED_PREFIX
from collectivekv._channel import Endpoint
from collectivekv.v1 import recommender_pb2 as pb
from envoy_harness import Replica


def traffic(users=20, skew=0.0):
    return Traffic(full_window_histories(ModelConfig(items=50, window=7), 30), users, 10, seed=0, skew=skew)


def test_arrivals_are_poisson_and_every_request_has_a_new_event():
    gaps = list(islice(traffic().gaps(200), 20_000))
    assert statistics.mean(gaps) == pytest.approx(1 / 200, rel=0.03)
    assert statistics.stdev(gaps) == pytest.approx(1 / 200, rel=0.05)
    requests = list(islice(traffic().requests(), 1000))
    assert len({event.event_id for request in requests for event in request.events}) == 1000
    assert all(request.user_id.startswith(RESERVED_PREFIX) for request in requests)


def test_skew_follows_zipfs_law():
    skewed = traffic(skew=1.0)
    counts = Counter(request.user_id for request in islice(skewed.requests(), 20_000))
    assert counts[skewed.user_ids[0]] / counts[skewed.user_ids[3]] == pytest.approx(4, rel=0.15)


def test_every_user_gets_a_whole_history():
    users = traffic()
    events = [event for request in users.histories(9) for event in request.events]
    assert Counter(event.user_id for event in events) == dict.fromkeys(users.user_ids, 7)


def test_sending_never_waits_for_a_reply():
    class Withholding:
        """Answers nothing until it has 30 requests, which a closed loop would never send."""

        def __init__(self):
            self.enough, self.asked = asyncio.Event(), 0

        async def ask(self, request):
            self.asked += 1
            number = self.asked
            if number == 30:
                self.enough.set()
            await self.enough.wait()
            return "UNAVAILABLE" if number <= 3 else pb.RecommendResponse()

    summary = asyncio.run(asyncio.wait_for(offer(Withholding(), traffic(), 500, 0.2), 60)).summary()
    assert summary["requests"] > 30
    assert (summary["errors"], summary["errors_by_code"]) == (3, {"UNAVAILABLE": 3})


def test_a_stall_in_the_generator_counts_against_every_request_that_it_delays():
    class Stalling:
        stalled = False

        async def ask(self, request):
            if not self.stalled:
                self.stalled = True
                time.sleep(0.5)
            return pb.RecommendResponse()

    summary = asyncio.run(offer(Stalling(), traffic(), 500, 0.2)).summary()
    assert summary["p50_ms"] >= 300  # Timed from the actual send, all but one would be instant.
    assert summary["generator_bound"] and "bottleneck" in summary["warnings"][0]


def server_that_sustains(limit):
    async def trial(rate):
        tally = Tally(rate, 1)
        for number in range(round(rate)):
            tally.record_send(0)
            tally.record_reply(number / rate, 0.002 if rate <= limit else 0.5)
        return tally

    return trial


@pytest.mark.parametrize("start", [30, 700, 5000])
def test_the_search_finds_the_highest_rate_from_any_start(start):
    result = Report(asyncio.run(search_rate(server_that_sustains(730), start, 50)), 50).result
    assert 730 / 1.1 <= result["max_rate"] <= 730
    assert result["p99_ms"] == pytest.approx(2, rel=0.01)


def test_a_search_in_which_nothing_passes_says_so_and_the_page_escapes_text():
    report = Report(asyncio.run(search_rate(server_that_sustains(0), 100, 50)), 50)
    assert report.result["max_rate"] is None
    page = report.html("<script>:1")
    assert "none that was tried" in page and "<script>" not in page and "data:image/svg+xml" in page


@pytest.mark.parametrize(("replies", "highest"), [(0, 50), (199, 99), (200, 99.5), (10_000, 99.99)])
def test_the_page_plots_no_percentile_that_its_replies_cannot_show(replies, highest):
    assert _measurable(replies)[-1] == highest


@pytest.mark.parametrize("connections", [1, 3])
def test_every_connection_is_used_and_a_user_keeps_to_one(connections):
    async def ask_twice():
        async with session.connected(Endpoint(f"127.0.0.1:{replica.port}"), connections) as server:
            transport = server.transport(False, 60)
            for user in [*range(30)] * 2:
                await transport.ask(pb.RecommendRequest(user_id=f"user-{user}"))

    with Replica() as replica:
        asyncio.run(ask_twice())
    calls = {call for call in replica.calls if call[0]}
    assert len(calls) == 30 and len({peer for _, _, peer in calls}) == connections
    assert all(user == header for user, header, _ in calls)
