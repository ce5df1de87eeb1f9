"""Preparing a model beside serving, on a pretend clock."""

import sys

import pytest

from ckv_server.control import giving_way as module


@pytest.fixture
def clock(monkeypatch):
    spent = {"working": 0.0, "resting": 0.0}

    def read():
        return sum(spent.values())

    monkeypatch.setattr(module, "perf_counter", read)
    monkeypatch.setattr(module, "sleep", lambda seconds: spent.update(resting=spent["resting"] + seconds))
    return spent


@pytest.mark.parametrize(("busy", "least", "most"), [(False, 1, 1), (True, 0.2, 0.25)])
def test_it_rests_only_for_requests_and_keeps_its_share(clock, busy, least, most):
    def work():
        clock["working"] += 0.0021

    with module.giving_way(lambda: busy, 25):
        for _ in range(100):
            work()
    assert least <= clock["working"] / sum(clock.values()) <= most


def test_a_failure_leaves_the_thread_as_it_was():
    with pytest.raises(KeyError), module.giving_way(bool, 25):
        raise KeyError
    assert sys.getprofile() is None
