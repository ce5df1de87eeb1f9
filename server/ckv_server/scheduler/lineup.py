"""The models being served, and which of them each user gets."""

from collections.abc import Iterable
from hashlib import blake2b

from ckv_server.scheduler.jobs import RecommendJob
from ckv_server.scheduler.runner import ModelRunner

_HASH_BYTES = 6


class Lineup:
    """It never changes, so any thread may read it. Runners with the same encoder share one cache."""

    def __init__(self, main: ModelRunner, canary: ModelRunner | None = None, share: float = 0.0) -> None:
        self.main, self.canary, self.share = main, canary, share
        self.runners = (main, canary) if canary else (main,)
        # Servers of all releases must agree on this hash. The salt gives each canary other users.
        self._salt = f"{canary.model.version}/" if canary else ""
        self._bound = int(share * 256**_HASH_BYTES).to_bytes(_HASH_BYTES)

    @property
    def holders(self) -> tuple[ModelRunner, ...]:
        """One runner for each cache."""
        shared = self.canary and self.canary.model.encoder_version == self.main.model.encoder_version
        return (self.main,) if shared else self.runners

    def runner_of(self, user_id: str | None) -> ModelRunner:
        """Anonymous sessions stay with the main model."""
        if self.canary is None or user_id is None:
            return self.main
        drawn = blake2b((self._salt + user_id).encode(), digest_size=_HASH_BYTES).digest()
        return self.canary if drawn < self._bound else self.main

    def split(self, jobs: list[RecommendJob]) -> Iterable[tuple[ModelRunner, list[RecommendJob]]]:
        if self.canary is None:
            return ((self.main, jobs),)
        groups: dict[ModelRunner, list[RecommendJob]] = {}
        for job in jobs:
            groups.setdefault(self.runner_of(job.user_id), []).append(job)
        return groups.items()
