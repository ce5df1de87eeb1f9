"""What a primary says of its replicas, and so how many of them a write waits for.

A replica is live while it is in sync and reports to its primary, or while the cluster lists it, as it does
for `cluster-node-timeout` after it falls silent. So a frozen replica fails the writes that wait for it for
about five seconds, or in a cluster for that timeout. A primary with no live replica acknowledges alone, which
is how a shard with one replica resumes after a failover.
"""

from ckv_store.valkey.address import Place

_SILENT_SECONDS = 3  # A replica reports each second. Valkey lists a silent one for a minute.


class Replicas:
    def __init__(self, least: int) -> None:
        self.places: list[Place] = []
        self.listed = 0  # By the cluster, which lists one until it agrees that it has failed.
        self.lagging = False  # From when a wait for them runs out, until they have caught up.
        self._least, self._live, self._heard, self._offset = least, 0, 0, 0

    @property
    def needed(self) -> int:
        return max(self._live, self.listed, self._least)

    def update(self, info: dict[str, str]) -> None:
        """A replica must be silent twice running, since after a pause of the primary's they all seem so."""
        online = [
            dict(field.partition("=")[::2] for field in value.split(","))
            for value in info.values()
            if "state=online" in value
        ]
        heard = [replica for replica in online if int(replica["lag"]) < _SILENT_SECONDS]
        self.places = [(replica["ip"], int(replica["port"])) for replica in online]
        self._live, self._heard = max(len(heard), min(self._heard, len(online))), len(heard)
        if sum(int(replica["offset"]) >= self._offset for replica in heard) >= self.needed:
            self.lagging = False
        self._offset = int(info["master_repl_offset"])
