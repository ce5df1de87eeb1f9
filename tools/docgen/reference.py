"""docs/reference."""

from pathlib import Path

from docgen import commands, metrics, rpcs, settings


def redraw(root: Path) -> None:
    folder = root / "docs/reference"
    folder.mkdir(exist_ok=True)
    for name, module in {
        "commands": commands,
        "settings": settings,
        "rpcs": rpcs,
        "metrics": metrics,
    }.items():
        (folder / f"{name}.md").write_text(module.render(), "utf-8")
