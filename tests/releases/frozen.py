"""Each release's set: its stored files, its answers and its names. Run as a module, it adds HEAD's."""

import json
import subprocess
import tarfile
import tempfile
from pathlib import Path

from releases import answers, making, names

HERE = Path(__file__).parent
SETS = sorted(path.parent for path in HERE.glob("*/files.tar.xz"))
MOST_BYTES = 3_000_000


def unpack(release, folder):
    with tarfile.open(release / "files.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none.
        archive.extractall(folder)
    return folder


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text("utf-8"))


def _git(*arguments):
    product = ["--", ".", ":!tests", ":!Makefile"]
    command = ["git", "-C", HERE.parents[1], *arguments, *product]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def _anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def freeze():
    if _git("status", "--porcelain"):
        raise SystemExit("Commit first: a set is named after the commit that made it.")
    commit = _git("log", "-1", "--format=%h", "--abbrev=7")
    if (HERE / commit).exists():
        raise SystemExit(f"{commit} is already frozen, and a set never changes.")
    with tempfile.TemporaryDirectory() as scratch:
        made, staged = Path(scratch, "made"), Path(scratch, "staged")
        made.mkdir()
        staged.mkdir()
        making.make(made)
        (made / "study/report.html").unlink()
        with tarfile.open(staged / "files.tar.xz", "w:xz") as archive:
            archive.add(made, ".", filter=_anonymous)
        found = {
            "answers": {name: ask() for name, ask in answers.questions(made).items()},
            "names": {
                kind: sorted(set(list_names(unpack(staged, Path(scratch, kind)))))
                for kind, list_names in names.KINDS.items()
            },
        }
        (HERE / commit).mkdir()
        (HERE / commit / "files.tar.xz").write_bytes((staged / "files.tar.xz").read_bytes())
    for name, content in found.items():
        (HERE / commit / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")
    print(f"Froze {commit} in {HERE / commit}")


if __name__ == "__main__":
    freeze()
