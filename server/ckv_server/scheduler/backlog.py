"""Users who are to be made warm, though no request is waiting for them."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from itertools import islice

_USERS_AT_ONCE = 1000  # So that a long list holds up no other thread.


class Reason(Enum):
    """From the most urgent."""

    PARTIAL = "partial"  # They got a partial reply.
    PREFETCH = "prefetch"
    RECENT = "recent"  # They were active, and a new encoder or retention has voided their codes.


class Backlog:
    """One thread takes users from it, and any may add them. Within a reason, the last added go first."""

    def __init__(self) -> None:
        self._users: dict[Reason, OrderedDict[str, None]] = {reason: OrderedDict() for reason in Reason}
        self._changed = threading.Condition()
        self._current: str | None = None
        self._awaited = self.closed = False

    def count(self, reason: Reason) -> int:
        return len(self._users[reason])

    @property
    def is_awaited(self) -> bool:
        """Whether a request is waiting for the user who is being warmed."""
        return self._awaited

    def add(self, reason: Reason, user_ids: Iterable[str], most: int | None = None) -> None:
        """Beyond `most` users, those who have waited longest are dropped."""
        users = self._users[reason]
        remaining = iter(user_ids)
        while some := list(islice(remaining, _USERS_AT_ONCE)):
            with self._changed:
                for user_id in some:
                    users[user_id] = None
                    users.move_to_end(user_id)
                while most is not None and len(users) > most:
                    users.popitem(last=False)
                self._changed.notify_all()

    def add_behind(self, reason: Reason, user_ids: Iterable[str]) -> None:
        """After everybody who is waiting, and in the order given."""
        users = self._users[reason]
        for user_id in user_ids:
            with self._changed:
                if user_id not in users:
                    users[user_id] = None
                    users.move_to_end(user_id, last=False)
                    self._changed.notify_all()

    def discard(self, user_id: str) -> None:
        with self._changed:
            for users in self._users.values():
                users.pop(user_id, None)

    def wait(self, reasons: Iterable[Reason], seconds: float | None) -> Reason | None:
        """The first of these that has a user. None after `seconds`, or once it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self.closed or any(map(self.count, reasons)), seconds)
            return None if self.closed else next(filter(self.count, reasons), None)

    @contextmanager
    def taking(self, reason: Reason) -> Iterator[str | None]:
        """The next user, who is being warmed until the block ends."""
        with self._changed:
            self._current = self._users[reason].popitem()[0] if self._users[reason] else None
        try:
            yield self._current
        finally:
            with self._changed:
                self._current, self._awaited = None, False
                self._changed.notify_all()

    def join(self, user_id: str) -> bool:
        """If the user is being warmed, hurries that, waits for its end, and returns True."""
        with self._changed:
            if self._current != user_id:
                return False
            self._awaited = True
            self._changed.wait_for(lambda: not self._awaited or self._current != user_id)
            return True

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()
