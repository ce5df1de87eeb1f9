"""Tables, and the marked places on a page that they fill."""

import re
from collections.abc import Callable, Iterable, Sequence

MARKED = re.compile(r"(<!-- ([\w-]+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    lines = [*map(line, rows)]
    return "\n".join([line(header), "|---" * len(header) + "|", *lines]) if lines else "Not measured yet."


def filled(page: str, lookup: Callable[[str], str | None]) -> str:
    """`lookup` gives a marker's text by its name, or None to leave it as it is."""

    def fill(match: re.Match[str]) -> str:
        text = lookup(match[2])
        return match[0] if text is None else f"{match[1]}{text}\n{match[4]}"

    return MARKED.sub(fill, page)
