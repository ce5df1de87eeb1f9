import re
import shlex

import duckdb
import pytest

from ckv_models.errors import InputError
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions


class Log:
    """A file or a folder under test. Histories come back as `{"ann": "a b c"}`."""

    def __init__(self, path):
        self.path = path

    def write(self, content, part=""):
        """Text, bytes, or a query whose rows are saved as Parquet."""
        file = self.path / part
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str) and content.startswith(("SELECT", "FROM")):
            duckdb.sql(content).write_parquet(str(file))
        else:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def read(self, **options):
        with read_events(self.path, ReadOptions(**options)) as file:
            self.notes = " ".join(file.summary.notes)
            self.events = [event for batch in file.events(999) for event in batch]
            assert [event for batch in file.batches() for event in batch.events()] == self.events
        users = {event.user_id: [] for event in self.events}
        for event in self.events:
            users[event.user_id].append(event.item_id)
        return {user: " ".join(items) for user, items in users.items()}

    def refusal(self, **options):
        with pytest.raises(InputError) as refused:
            self.read(**options)
        return str(refused.value)

    def follow(self, **options):
        """The histories that each flag in the refusal gives, when it is typed just as it is shown."""
        flags = re.findall(r"(?<!another )--([a-z-]+) ('[^']*'|[^\s,]+)", self.refusal(**options))
        given = [{flag.replace("-", "_"): shlex.split(value)[0]} for flag, value in flags]
        return [self.read(**options | one) for one in given]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")
