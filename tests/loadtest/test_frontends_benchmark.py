"""It runs, and finds the engine among the processes. Nothing here depends on a speed."""

import sys

import pytest

from service_harness import ckv


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_engines_time_is_a_part_of_the_servers():
    shape = "--shape", "default", "--window", 16, "--items", 1000
    result = ckv("bench", "frontends", *shape, "--batch", 8, "--seconds", 0.3, "--device", "cpu")
    for calls in ("batch", "unary"):
        assert 0 < result[f"{calls}_alone_loop_us"] < result[f"{calls}_alone_engine_us"]
        assert (
            0
            < result[f"{calls}_fed_loop_us"]
            < result[f"{calls}_fed_engine_us"]
            < result[f"{calls}_fed_all_us"]
        )
