"""One served model: its items, filters, saved codes and drift."""
