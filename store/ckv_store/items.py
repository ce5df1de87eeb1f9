"""The limits on what the catalogue keeps for an item, and the form of its vector."""

import math
import struct
from collections.abc import Sequence

MAX_TAGS = 64
MAX_TITLE_BYTES = 2048
MAX_VECTOR_LENGTH = 4096


def pack_vector(values: Sequence[float]) -> bytes:
    """Little-endian float32. A `ValueError` says what is wrong, in words that follow "its vector"."""
    if len(values) > MAX_VECTOR_LENGTH:
        raise ValueError(f"has {len(values)} numbers; the limit is {MAX_VECTOR_LENGTH}")
    try:
        if math.isfinite(sum(values)):
            return struct.pack(f"<{len(values)}f", *values)
    except OverflowError:
        pass
    raise ValueError("has a number that is not finite, or is too large for 32 bits")


def unpack_vector(data: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(data) // 4}f", data)
