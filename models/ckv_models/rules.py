"""What training learned about the log that serving must apply too."""

from dataclasses import dataclass
from typing import Any

REPEAT_THRESHOLD = 0.05
"""Above this share of events that repeat one of the user's earlier items, seen items stay eligible."""


@dataclass(frozen=True)
class Rules:
    include_seen: bool = False
    event_types: tuple[str, ...] | None = None  # None counts every type.

    def counts(self, event_type: str) -> bool:
        """Whether an event of this type enters the history. An event without a type always does."""
        return self.event_types is None or not event_type or event_type in self.event_types

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Rules":
        types = fields["event_types"]
        return cls(bool(fields["include_seen"]), None if types is None else tuple(map(str, types)))
