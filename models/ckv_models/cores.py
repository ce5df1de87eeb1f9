"""How much of the CPU this process may use. It imports no numeric library, which would read these first."""

import math
import os
from contextlib import suppress
from pathlib import Path


def cpu_quota(root: Path = Path("/")) -> int | None:
    """A container's limit in whole cores, which the number of cores that it sees does not show."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            mount, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # The word "max" is no limit, and nor is −1.
                    quota, period = " ".join((mount / folder / name).read_text() for name in names).split()
                    limits += [int(quota) / int(period)] * (int(quota) > 0)
    return max(1, math.floor(min(limits))) if limits else None


def share_the_cpu() -> None:
    """Call it before torch or NumPy is imported. What the environment already says stands.

    An OpenMP thread spins for milliseconds while it waits for the others. On a busy machine one of those is
    often not running, so every small operation costs a whole time slice.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    if (quota := cpu_quota()) and quota < len(os.sched_getaffinity(0)):
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))
