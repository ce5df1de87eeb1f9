"""`ckv size`."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckv.sizing import _describe
from ckv_loadtest.sizing import measuring
from ckv_loadtest.sizing.plan import UTILISATION, Demand, Figures, check_demand, plan
from ckv_models.errors import InputError
from ckv_server.control.budget import divide
from ckv_server.engine.footprint import footprint
from service_harness import Server, ckv, small_bundle

FIGURES = Figures(40_000, 8_000_000, 1_000_000, 300_000_000, replica_rate=500, rebuild_seconds=0.36)


def test_a_worked_example():
    result = plan(FIGURES, Demand(10**8, 10**7, 2000, 10_000, 40_001_000_000, event_bytes=50))
    assert (result["replicas_for_memory"], result["replicas_for_rate"], result["replicas"]) == (10, 29, 29)
    assert result["memory_bytes_per_replica"] == 344_828 * 40_000 + 601_000_000
    assert (result["full_cache"]["replicas"], result["full_cache"]["resident_bytes"]) == (2000, 8 * 10**13)
    assert (result["rebuild_replica_hours"], result["stored_event_bytes"]) == (1000, 10**13)
    assert "400 GB" in (text := _describe(result, given_rate=True)) and "80 TB" in text


def test_cold_users_and_retrains_are_counted():
    figures, demand = replace(FIGURES, partial_seconds=0.04), Demand(10**7, 10**7, 2000, 10_000, 10**11)
    result = plan(figures, replace(demand, cold_share=0.005, rebuild_percent=50))
    assert result["target_rate_per_replica"] == pytest.approx(0.7 / (1 / 500 + 0.005 * 0.4))
    assert (result["replicas"], plan(figures, demand)["replicas"]) == (58, 29)
    assert result["hours_to_warm_after_retrain"] == pytest.approx(1000 / 58 / 0.5)
    assert "34.5 hours" in (text := _describe(result, given_rate=True)) and "40.0 ms" in text


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 10**10), st.floats(1, 1e7), st.integers(10**7, 10**12))
def test_the_replicas_are_enough_and_one_fewer_is_not(users, rate, cache_bytes):
    def enough(replicas):
        held = replicas * ((cache_bytes - FIGURES.pool_bytes) // FIGURES.bytes_per_user)
        return held >= users and replicas >= rate / (UTILISATION * FIGURES.replica_rate)

    result = plan(FIGURES, Demand(users, users, 100, rate, cache_bytes))
    assert enough(result["replicas"]) and not enough(result["replicas"] - 1)
    assert result["cache_bytes_per_replica"] <= cache_bytes


def test_impossible_demands_are_refused():
    demand = Demand(10, 10, 100, 1, 10**9)
    with pytest.raises(InputError, match="--active-users"):
        check_demand(replace(demand, active_users=11))
    with pytest.raises(InputError, match="--cache-bytes must be at least 1040000"):
        plan(FIGURES, replace(demand, cache_bytes=1_000_000))


def test_the_measured_size_agrees_with_the_bundles(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "LocalServer", Server)  # The same server, without the wait for imports.
    (bundle := small_bundle(window=150)).save(tmp_path / "bundle")
    result = ckv(
        "size", tmp_path / "bundle", "--users", 10**6, "--history", 300, "--rate", 1e5, "--seconds", 0.2
    )
    figures, sizes = result["figures"], footprint(bundle.model)
    assert figures["bytes_per_user"] == pytest.approx(sizes.resident_bytes_per_user, rel=0.1)
    assert figures["pool_bytes"] == sizes.pool_bytes
    assert figures["full_kv_bytes_per_user"] == sizes.full_kv_bytes_per_user
    assert result["replicas"] * figures["replica_rate"] > 1e5 and figures["rebuild_seconds"] > 0
    assert figures["partial_seconds"] > 0
    for_users = divide(result["cache_bytes_per_replica"], bundle).main - sizes.pool_bytes
    assert result["replicas"] * (for_users // figures["bytes_per_user"]) >= 10**6
