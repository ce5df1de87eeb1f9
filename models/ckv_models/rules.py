"""What training learned about the log that serving must apply too.

A served event has a type and no label, so its label travels in the type: `rating=4` or `watch;rating=4`.
"""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckv_models.interrupted import standing

REPEAT_THRESHOLD = 0.05
"""Above this share of events that repeat one of the user's earlier items, seen items stay eligible."""

# The event file reader runs these in SQL, so they keep to what Python and RE2 read alike.
LABELLED_TYPE = r"(?s)^(?:(.*);)?([a-z0-9_]+)=(|true|false|-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)$"
"""Groups: the plain type, the label's name, and its value."""
_LABELLED_TYPE = re.compile(LABELLED_TYPE)
_WORDS = {"": math.nan, "true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class Rules:
    include_seen: bool = False
    event_types: tuple[str, ...] | None = None  # Letter case is ignored. None counts every type.
    label: str | None = None  # The name of the label that decides. None ignores labels.
    min_label: float | None = None  # None counts any label above zero.

    def counts(self, event_type: str) -> bool:
        """Whether an event enters the history. It is judged only on what it carries: type, label or both."""
        if not event_type or (self.event_types is None and self.label is None):
            return True
        if match := _LABELLED_TYPE.fullmatch(event_type):
            event_type, name, text = match.groups("")
            value = _WORDS[text] if text in _WORDS else float(text)
            if name == self.label and not (value > 0 if self.min_label is None else value >= self.min_label):
                return False
        return self.counts_type(event_type)

    def clicked(self, event_type: str) -> bool | None:
        """What the label of an impression says. None for any other event."""
        match = _LABELLED_TYPE.fullmatch(event_type)
        if not match or match[2] != self.label or not match[3] or not self.counts_type(match[1] or ""):
            return None
        return self.counts(event_type)

    def counts_type(self, plain_type: str) -> bool:
        if self.event_types is None or not plain_type or plain_type in self.event_types:
            return True
        return plain_type.casefold() in map(str.casefold, self.event_types)

    def describe(self) -> str:
        """Which events count."""
        parts = [f"type {' or '.join(self.event_types)}"] if self.event_types else []
        if self.label:
            parts.append(
                f"{self.label} above 0"
                if self.min_label is None
                else f"{self.label} {self.min_label:g} or more"
            )
        return f"events with {' and '.join(parts)}" if parts else "all events"

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Rules":
        types, label, least = fields["event_types"], fields.get("label"), fields.get("min_label")
        return cls(
            bool(fields["include_seen"]),
            None if types is None else tuple(map(str, types)),
            None if label is None else str(label),
            None if least is None else float(least),
        )

    @classmethod
    def peek(cls, bundle: Path) -> "Rules | None":
        """A bundle's rules, without its weights. None if it is unreadable, which `Bundle.load` explains."""
        try:
            return cls.from_dict(json.loads((standing(bundle) / "bundle.json").read_bytes())["rules"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None


def plain_type(event_type: str) -> str:
    """Without any label, and in lower case."""
    match = _LABELLED_TYPE.fullmatch(event_type)
    return (match[1] or "" if match else event_type).casefold()


def peek_click_context(bundle: Path) -> tuple[str, ...] | None:
    """A click bundle's context columns, if any. None for another kind of bundle, or an unreadable one."""
    try:
        model = json.loads((standing(bundle) / "bundle.json").read_bytes())["model"]
        return (
            tuple(dict.fromkeys(column for column, _ in model.get("context", ()))) if model["click"] else None
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
