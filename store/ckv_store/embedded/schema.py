"""The stored formats. A change to `EVENTS` needs a new version and a migration; codes are disposable."""

from dataclasses import replace
from pathlib import Path

from ckv_store.embedded.database import Format

EVENTS = Format(
    "events.sqlite",
    b"CKVS",
    version=2,
    durable=True,
    schema="""
CREATE TABLE settings (name TEXT PRIMARY KEY, value ANY) STRICT, WITHOUT ROWID;
INSERT INTO settings VALUES ('tombstone_key', randomblob(32));

CREATE TABLE users (
    user INTEGER PRIMARY KEY, user_id TEXT NOT NULL UNIQUE,
    seq INTEGER NOT NULL, digest TEXT NOT NULL,  -- The head. The digest is in hex.
    floor INTEGER NOT NULL,  -- Heads before this sequence number name events that have been removed.
    erased_until INTEGER NOT NULL  -- A copy of the time on the user's tombstone.
) STRICT;

-- In history order, so that a history is read in one sweep.
CREATE TABLE events (
    user INTEGER NOT NULL, time INTEGER NOT NULL, seq INTEGER NOT NULL,
    item_id TEXT NOT NULL, event_type TEXT NOT NULL,
    event_id TEXT NOT NULL, given_time INTEGER, received INTEGER NOT NULL,
    PRIMARY KEY (user, time, seq)
) STRICT, WITHOUT ROWID;
CREATE UNIQUE INDEX events_by_id ON events (user, event_id);

CREATE TABLE tombstones (
    hash BLOB PRIMARY KEY, time INTEGER NOT NULL, seq INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- The latest deletions, by the user's keyed hash in hex, for other processes to follow.
CREATE TABLE deletions (number INTEGER PRIMARY KEY AUTOINCREMENT, mark TEXT NOT NULL) STRICT;

CREATE TABLE items (
    version INTEGER PRIMARY KEY AUTOINCREMENT,  -- Renewed by each change.
    item_id TEXT NOT NULL UNIQUE, tags TEXT NOT NULL, hidden INTEGER NOT NULL
) STRICT;
""",
)

TO_VERSION_2 = """
CREATE TABLE item_contents (item_id TEXT PRIMARY KEY, title TEXT NOT NULL, vector BLOB NOT NULL) STRICT;
PRAGMA user_version = 2;
"""

# The first merge adds it, at version 2. See links.py.
LINKS = """
CREATE TABLE links (
    account BLOB NOT NULL, guest BLOB NOT NULL, time INTEGER NOT NULL, salt BLOB NOT NULL,
    PRIMARY KEY (account, guest, time)
) STRICT, WITHOUT ROWID;
"""

CODES = Format(
    "codes.sqlite",
    b"CKVC",
    version=1,
    durable=False,
    schema="""
CREATE TABLE codes (
    age INTEGER PRIMARY KEY, user_hash BLOB NOT NULL UNIQUE, model TEXT NOT NULL, data BLOB NOT NULL
) STRICT;
""",
)

PROMPT_CODES = replace(CODES, file_name="prompt-codes.sqlite")


def has_held_a_store(directory: Path) -> bool:
    return any(any(directory.glob(f"{format.file_name}*")) for format in (EVENTS, CODES, PROMPT_CODES))
