"""The `ckv` command, and the same jobs from Python. Only the names in `__all__` are public.

Everything imports what it needs when it runs, so that help is instant.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckv._api import Model, evaluate, load, train

__all__ = ["Model", "evaluate", "load", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ckv' has no attribute {name!r}")
    from ckv import _api

    return getattr(_api, name)


def __dir__() -> list[str]:
    return __all__
