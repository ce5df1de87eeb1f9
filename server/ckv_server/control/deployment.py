"""The model that the store wants every server to serve, and its copies of the bundles."""

import io
import json
import logging
import shutil
import tempfile
import time
import zipfile
import zlib
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Literal, NamedTuple

from ckv_models.bundle import MANIFEST, Bundle, check_destination
from ckv_models.errors import InputError
from ckv_server.errors import WrongState
from ckv_store.base import Store
from ckv_store.events import StoreError

log = logging.getLogger(__name__)

_NOTE = "model"
_ZIP_HEADERS_BYTES = 1 << 16
_FORMAT_VERSION = 1
_REMEMBERED_VERSIONS = 100


class Superseded(NamedTuple):
    """An earlier deployment, as it stood when another began."""

    started_path: str
    started: str
    current: str


@dataclass(frozen=True)
class Deployment:
    """The store keeps copies of `current`, `previous` and `canary`: paths may be rewritten, or far away."""

    started_path: str
    started: str  # The version that the command line named.
    current: str
    previous: str = ""
    loaded: tuple[str, ...] = ()  # Every version swapped in since.
    superseded: tuple[Superseded, ...] = ()
    cause: Literal["start", "load", "rollback"] = "load"  # Of the change from `previous` to `current`.
    immediate: bool = False  # Whether servers make that change without warming users.
    canary: str = ""  # The first release ignores it, and serves `current` to all.
    share: float = 0.0
    since: int = 0  # When the models or the share last changed, in Unix microseconds.

    @property
    def lineup(self) -> tuple[str, str, float]:
        return self.current, self.canary, self.share

    def continues(self, path: Path, version: str) -> bool:
        """Whether a command line is the one that these swaps followed, and not a new deployment."""
        return version == self.started or (str(path) == self.started_path and version in self.loaded)

    def earlier(self, path: Path, version: str) -> Superseded | None:
        """The superseded deployment that a command line belongs to."""
        for each in reversed(self.superseded):
            if version == each.started or (str(path), version) == (each.started_path, each.current):
                return each
        return None

    def started_elsewhere(self, path: Path) -> bool:
        """Whether `current` is wanted only because a server started with a bundle from another path."""
        return self.cause == "start" and self.started_path != str(path)

    def swapped_to(
        self, version: str, cause: Literal["start", "load", "rollback"] = "load", immediate: bool = False
    ) -> "Deployment":
        """It ends any canary."""
        changed = replace(self.with_canary("", 0.0), cause=cause, immediate=immediate)
        if version == self.current:
            return changed
        loaded = (*self.loaded, version)[-_REMEMBERED_VERSIONS:]
        return replace(changed, current=version, previous=self.current, loaded=loaded, since=self._later())

    def with_canary(self, version: str, share: float) -> "Deployment":
        if (version, share) == (self.canary, self.share):
            return self
        loaded = (*self.loaded, version)[-_REMEMBERED_VERSIONS:] if version else self.loaded
        changed = replace(self, canary=version, share=share, since=self._later())
        return replace(changed, loaded=loaded, cause="load", immediate=False)

    def _later(self) -> int:
        return max(self.since + 1, time.time_ns() // 1000)

    def succeeded_by(self, path: Path, started: str, current: str) -> "Deployment":
        """A new deployment, from which a rollback returns to this one's model."""
        ours = Superseded(self.started_path, self.started, self.current)
        superseded = tuple(each for each in (*self.superseded, ours) if each.started != started)
        return replace(
            self.swapped_to(current, "start"),
            started_path=str(path),
            started=started,
            loaded=(current,),
            superseded=superseded[-_REMEMBERED_VERSIONS:],
        )


class Record:
    """What the store wanted when this was made. `deployment` is None until a server has started on it."""

    def __init__(self, store: Store) -> None:
        self._store, self._text = store, store.note(_NOTE)
        self.deployment = _parse(self._text) if self._text else None

    def replace(
        self, new: Deployment, source: Path | None, copying: AbstractContextManager[None] | None = None
    ) -> bool:
        """False if another server changed it first. `source` holds the newest model, if the store may not."""
        store = self._store
        copies = store.bundle_versions()  # Listed first, so that a copy made for the next swap is spared.
        if source:
            with copying or nullcontext():
                keep_copy(store, source, new.canary or new.current)
        text = json.dumps({"format_version": _FORMAT_VERSION, **asdict(new)})
        if not store.replace_note(_NOTE, self._text, text):
            return False
        try:
            for version in set(copies) - {new.current, new.previous, new.canary}:
                store.drop_bundle(version)
        except StoreError:
            pass  # The swap stands, and the next one drops them.
        return True


def _parse(text: str) -> Deployment:
    found = json.loads(text)
    if found.get("format_version", 1) > _FORMAT_VERSION:
        raise StoreError("a newer release recorded the store's model; upgrade collectivekv")
    found["superseded"] = tuple(Superseded(*each) for each in found.get("superseded", ()))
    return Deployment(
        **{field.name: found[field.name] for field in fields(Deployment) if field.name in found}
    )


def keep_copy(store: Store, path: Path, version: str) -> None:
    """Copies the files as they are, since saving an older release's bundle again could change its version."""
    if version in store.bundle_versions():
        with suppress(InputError, WrongState, StoreError):
            if load_copy(store, version).version == version:
                return
        log.warning("the store's copy of model %s cannot be loaded, so it is being replaced", version)
    try:
        manifest = (path / MANIFEST).read_bytes()
        described = json.loads(manifest)
        packed = _pack({name: path / Path(name).name for name in described["sha256"]}, manifest)
        unchanged = described["model_version"] == version and (path / MANIFEST).read_bytes() == manifest
    except (OSError, ValueError, KeyError):
        unchanged = False
    if not unchanged:
        raise InputError(f"the bundle {path} changed while it was being loaded; try again")
    store.put_bundle(version, packed)


def _pack(files: dict[str, Path], manifest: bytes) -> bytes:
    """One large copy would hold the interpreter lock, and stall requests.

    So files go in by pieces, and the buffer has its size from the start, since growing it copies it.
    """
    sizes = {name: source.stat().st_size for name, source in files.items()}
    packed = io.BytesIO(bytes(sum(sizes.values()) + len(manifest) + _ZIP_HEADERS_BYTES))
    with zipfile.ZipFile(packed, "w") as archive:
        for name, source in files.items():
            entry = zipfile.ZipInfo(name)
            entry.file_size = sizes[name]
            with open(source, "rb") as file, archive.open(entry, "w") as target:
                shutil.copyfileobj(file, target)
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest)
    packed.truncate()
    return packed.getvalue()


def _unpack_copy(store: Store, version: str, directory: Path) -> None:
    if (packed := store.get_bundle(version)) is None:
        raise WrongState(f"the store has no copy of model {version}")
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            archive.extractall(directory)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise WrongState(f"the store's copy of model {version} is damaged") from error
    except OSError as error:
        raise WrongState(f"cannot unpack model {version} in {directory}: {error.strerror}") from error


def load_copy(store: Store, version: str) -> Bundle:
    with tempfile.TemporaryDirectory(prefix="ckv-model-") as directory:
        _unpack_copy(store, version, Path(directory))
        return Bundle.load(Path(directory))


def save_wanted(store: Store, out: Path) -> str:
    """Returns the version."""
    if not (wanted := Record(store).deployment):
        raise InputError("no server has started on this store, so it holds no model")
    if (out := check_destination(out)).exists():
        raise InputError(f"{out} exists; choose another --out")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as directory:
        staged = Path(directory, "bundle")
        try:
            _unpack_copy(store, wanted.current, staged)
        except WrongState as error:
            raise InputError(str(error)) from error
        staged.rename(out)
    return wanted.current
