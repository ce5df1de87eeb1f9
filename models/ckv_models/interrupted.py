"""What is left when a process dies while it replaces a bundle, between the two renames."""

import glob
from pathlib import Path


def set_aside(path: Path) -> list[Path]:
    """The earlier bundles that a save moved away from `path` and never replaced, newest first."""
    path = path.resolve()
    moved = path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.replaced")
    unfinished = [old for old in moved if old.with_suffix(".partial").exists()]
    return sorted(unfinished, key=lambda old: old.stat().st_mtime_ns, reverse=True)


def standing(path: Path) -> Path:
    """Where the bundle last saved to `path` is. Nothing is moved back, since that save may yet go on."""
    return path if path.exists() else next(iter(set_aside(path)), path)
