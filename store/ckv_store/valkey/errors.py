"""The failures of a Valkey that callers tell apart."""

from ckv_store.events import StoreError


class Unfit(StoreError):
    """The server could lose events, by its own settings."""


class Full(StoreError):
    pass


class Loading(StoreError):
    """The server is reading its files, and will answer when it has."""


class Wiped(StoreError):
    """The server has lost what it held, but works. `ping` raises this once for each loss."""
