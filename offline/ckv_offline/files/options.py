"""What a user can say about an event file."""

from dataclasses import dataclass

from ckv_models.rules import Rules


@dataclass(frozen=True)
class ReadOptions:
    """Columns go by name, or by position from 1. None finds a column by its usual names; "none" uses none."""

    user_col: str | None = None
    item_col: str | None = None
    time_col: str | None = None
    type_col: str | None = None
    event_id_col: str | None = None
    label_col: str | None = None
    order_col: str | None = None
    zone_col: str | None = None
    time_format: str | None = None
    separator: str | None = None
    list_separator: str | None = None
    header: bool | None = None
    user_per_line: bool = False
    event_types: tuple[str, ...] | None = None
    min_label: float | None = None
    rules: Rules | None = None  # A bundle's, which hold where the options above say nothing.
    needs_label: bool = False  # The rows are impressions, so a label is looked for without being asked for.
    one_user: bool = False  # The rows are one history, so they need no user column.
    context_cols: tuple[str, ...] | None = None
    known_context: tuple[str, ...] = ()  # Bundles' context columns, which the file may lack.
    keeps_non_clicks: bool = False  # Among the events to store, as a click model needs.

    @property
    def seeks_label(self) -> bool:
        return self.needs_label or self.min_label is not None

    def named_columns(self) -> dict[str, str]:
        roles = ("user", "item", "time", "zone", "type", "event_id", "label", "order")
        return {role: given for role in roles if (given := getattr(self, f"{role}_col"))}
