"""Seeded mutation of bytes. With LONG_TRIALS=1 a fuzz test gets ten minutes of CPU. FUZZ_SEED varies it."""

import os
import random
import time

import pytest

from trial_figures import record

LONG = os.environ.get("LONG_TRIALS") == "1"
unhurried = pytest.mark.timeout(4 * 3600 if LONG else 300)

_EDGES = [0, 1, 2, 15, 16, 17, 18, 127, 128, 255, 256, 4096, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63, -1]


def rounds(parser, quick):
    """Yields a generator for each round, seeded by the round so that FUZZ_FROM can repeat a failure."""
    end = time.process_time() + 600 if LONG else 0
    number = first = int(os.environ.get("FUZZ_FROM", 0))
    try:
        while number < first + quick or time.process_time() < end:
            yield random.Random(f"{os.environ.get('FUZZ_SEED', 0)}/{number}")
            number += 1
    finally:
        print(f"\nrounds {first:,} to {number:,}")
    record(f"fuzz-{parser}", rounds=number - first)


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at = rng.randrange(min(len(data), rng.choice([48, 400, len(data)])) + 1)
        size = rng.choice([1, 2, 4, 8])
        match rng.randrange(8):
            case 0:
                del data[at : at + rng.choice([size, len(data)])]
            case 1:
                data[at:at] = rng.choice([rng.randbytes(size), data[rng.randrange(len(data) + 1) :][:64]])
            case 2 | 3:
                at -= at % size
                data[at : at + size] = (rng.choice(_EDGES) % 256**size).to_bytes(size, "little")
            case 4 | 5:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
            case _:
                data[at : at + size] = rng.randbytes(size)
    return bytes(data)
