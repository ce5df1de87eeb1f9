"""How a worker's --cache-bytes is shared between its models and the sample of their replies."""

from typing import NamedTuple

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_server.engine.footprint import footprint

_SAMPLE_PART = 128
_MOST_SAMPLE_BYTES = 8 << 20
_FEWEST_USERS = 3  # More than an engine insists on.


class Budget(NamedTuple):
    main: int
    canary: int  # The same bytes as `main`, if the two have one encoder and so one cache.
    sample: int


def divide(cache_bytes: int, main: Bundle, canary: Bundle | None = None, share: float = 0.0) -> Budget:
    """Two caches get their pools and a few users, and the rest by their shares of the users."""
    least = _least(main)
    sample = min(max(0, cache_bytes - least) // _SAMPLE_PART, _MOST_SAMPLE_BYTES)
    whole = cache_bytes - sample
    if not canary or canary.encoder_version == main.encoder_version:
        return Budget(whole, whole, sample)
    if (spare := whole - least - (own := _least(canary))) < 0:
        enough = least + own + own // (_SAMPLE_PART - 1) + 1
        raise InputError(
            f"a canary with another encoder needs --cache-bytes of at least {enough} for each worker"
        )
    own += int(share * spare)
    return Budget(whole - own, own, sample)


def _least(bundle: Bundle) -> int:
    sizes = footprint(bundle.model)
    return sizes.pool_bytes + _FEWEST_USERS * sizes.resident_bytes_per_user
