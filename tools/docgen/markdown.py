"""What the reference pages share."""

import ast
import inspect
import re
from collections.abc import Iterable
from itertools import pairwise

_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")


def page(title: str, *parts: str) -> str:
    return "\n\n".join([f"# {title}", "<!--generated-by:make-docs-->", *parts]) + "\n"


def prose(text: str) -> str:
    """Text that was written for a terminal, on one line, with its flags as code."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [_FLAG.sub(r"`\g<0>`", piece.replace("*", r"\*")) for piece in pieces[::2]]
    return "`".join(pieces)


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def attribute_docstrings(cls: type) -> dict[str, str]:
    """Python does not keep them, so they come from the source."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case (
                ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]),
                ast.Expr(ast.Constant(str(text))),
            ):
                found[name] = prose(text)
    return found
