"""Model bundles, each one file in the store's directory."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckv_store.embedded.directory import move_durably
from ckv_store.events import StoreError

_PIECE_BYTES = 1 << 20  # Each is synced alone, so that no event's sync waits behind a whole model.


class BundleFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def put(self, version: str, data: bytes) -> None:
        with _failing():
            self._directory.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=self._directory) as staging:
                staged = Path(staging, version)
                with open(staged, "wb") as file:
                    for start in range(0, len(data), _PIECE_BYTES):
                        file.write(memoryview(data)[start : start + _PIECE_BYTES])
                        os.fsync(file.fileno())
                move_durably(staged, self._directory / version)

    def get(self, version: str) -> bytes | None:
        with _failing():
            try:
                return (self._directory / version).read_bytes()
            except FileNotFoundError:
                return None

    def versions(self) -> list[str]:
        with _failing():
            return sorted(path.name for path in self._directory.glob("*") if path.is_file())

    def drop(self, version: str) -> None:
        with _failing():
            (self._directory / version).unlink(missing_ok=True)


@contextmanager
def _failing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"the store cannot use its copy of a model: {error.strerror}") from error
