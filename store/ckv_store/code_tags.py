"""A keyed tag that ties saved codes to their store, user and model.

After SIGMark, a keyed watermark that is checked without the original. Here an HMAC does that job.
"""

import hmac

from ckv_store.events import SEPARATOR

_TAG_BYTES = 16


class CodeTagger:
    """Its key derives from the store's own, which every replica reads, and a backup or a migration keeps."""

    def __init__(self, store_key: bytes) -> None:
        self._key = hmac.digest(store_key, b"saved codes", "sha256")

    def attach(self, body: bytes, *names: str) -> bytes:
        """`names` say whose codes these are, and what made them. They are not stored."""
        return body + self._tag(body, names)

    def check(self, data: bytes, *names: str) -> bytes | None:
        """The body, if this store's key tagged exactly these bytes under these names."""
        body = data[:-_TAG_BYTES]
        return body if hmac.compare_digest(data[-_TAG_BYTES:], self._tag(body, names)) else None

    def _tag(self, body: bytes, names: tuple[str, ...]) -> bytes:
        key = hmac.digest(self._key, SEPARATOR.join(name.encode() for name in names), "sha256")
        return hmac.digest(key, body, "sha256")[:_TAG_BYTES]
