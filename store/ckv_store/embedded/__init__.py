"""The parts of `SqliteStore`."""
