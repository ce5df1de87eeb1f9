"""Every task that the benchmark covers."""

from ckv_offline.quality.cells import Suite

SUITES: tuple[Suite, ...] = ()
