"""Whether a server's settings let it keep what the store's URL promises.

Snapshots alone lose every write since the last one, and under a policy that evicts, parts of histories vanish
with no error. Where CONFIG GET is denied, `appendfsync` goes unchecked, with a warning.
"""

import logging
from typing import Any

from valkey.exceptions import ResponseError

from ckv_store.valkey.address import Ack, Address
from ckv_store.valkey.errors import Loading, Unfit

log = logging.getLogger(__name__)


def parse_info(reply: bytes) -> dict[str, str]:
    lines = (line.partition(":") for line in reply.decode(errors="replace").splitlines())
    return {name: value for name, _, value in lines}


class Vetting:
    def __init__(self, name: str, address: Address) -> None:
        self._name, self._address = name, address
        self._asks_fsync = address.ack is Ack.DISKS

    def commands(self) -> list[tuple[str, ...]]:
        info = ("INFO", "replication", "cluster", "memory", "persistence")
        return [info, ("CONFIG", "GET", "appendfsync")] if self._asks_fsync else [info]

    def judge(self, reply: bytes, fsync: Any = None) -> dict[str, str]:
        """Takes the replies to `commands`, and returns the INFO."""
        info, name, address = parse_info(reply), self._name, self._address
        if "1" in (info.get("loading"), info.get("async_loading")):  # Meanwhile it reports no AOF.
            raise Loading(f"{name} is still loading its data")
        policy = info.get("maxmemory_policy")
        if policy != "noeviction" and not (address.allow_unsafe or address.allow_eviction):
            raise Unfit(
                f"{name} evicts keys ({policy}); set maxmemory-policy noeviction, "
                "or add allow_eviction=true to the store's URL"
            )
        if info.get("aof_enabled") != "1" and not (address.allow_unsafe or address.allow_no_aof):
            raise Unfit(
                f"{name} does not persist every write; set appendonly yes, or if it cannot, "
                "add allow_no_aof=true to the store's URL and rely on its replicas"
            )
        if fsync is not None and self._asks_fsync:
            self._judge_fsync(fsync)
        return info

    def _judge_fsync(self, reply: Any) -> None:
        """Under `everysec`, Valkey's WAITAOF confirms writes that it has not synced."""
        if isinstance(reply, ResponseError) or not reply:
            doubt = f"{self._name} does not answer CONFIG GET appendfsync"
        elif reply[1] == b"always":
            return
        else:
            doubt = f"{self._name} has appendfsync {reply[1].decode()}"
            if not self._address.allow_unsafe:
                raise Unfit(
                    f"{doubt}, so ack=disks would confirm writes that are not on disk; "
                    "set appendfsync always, or use ack=replicas"
                )
        self._asks_fsync = False
        log.warning("%s; ack=disks holds only under appendfsync always", doubt)
