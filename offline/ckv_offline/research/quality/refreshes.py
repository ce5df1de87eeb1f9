"""The cell for refreshes: week by week, a stale model beside a refreshed and a retrained one."""

from typing import Any

from ckv_models.bundle import Bundle
from ckv_offline.data.moments import parse_moment, show_moment
from ckv_offline.data.splits import HOLDOUT_USERS, cases_after
from ckv_offline.metrics.ranks import gains
from ckv_offline.pipeline import train_bundle
from ckv_offline.research.artifacts import ArtifactCache
from ckv_offline.research.quality.cells import Result
from ckv_offline.research.quality.next_item_models import Subject
from ckv_offline.tasks.next_item.served import Served

_WEEK = 7 * 86_400 * 10**6


def measure(subject: Subject, weeks: int, artifacts: ArtifactCache) -> Result:
    """Each week's models start from the week before's. The retrained one has a full cache."""
    log, first = subject.log(artifacts), parse_moment(subject.settings.until or "", "until")
    stale = subject.compressed(artifacts, "collective")
    models, found = {"stale": stale, "refreshed": stale, "retrained": subject.full(artifacts)}, []
    for week in range(weeks):
        cut = first + week * _WEEK
        if week:
            models["refreshed"] = _next(subject, artifacts, models["refreshed"], cut, refresh=True)
            models["retrained"] = _next(subject, artifacts, models["retrained"], cut, kv="full")
        tested = log.in_visits() if stale.config.visits else log
        cases = cases_after(tested.until(cut + _WEEK), cut, HOLDOUT_USERS)
        ranks = {
            name: Served(model, cases, artifacts.device).ranks().served for name, model in models.items()
        }
        found.append(
            {
                "from": show_moment(cut),
                "cases": len(cases.firsts),
                "skipped_share": models["refreshed"].training.get("refresh", {}).get("skipped_share", 0.0),
                **{name: gains(each, 10, cases.groups).mean().item() for name, each in ranks.items()},
            }
        )
    return {"weeks": found, "keeps_codes": models["refreshed"].encoder_version == stale.encoder_version}


def _next(subject: Subject, artifacts: ArtifactCache, parent: Bundle, cut: int, **flags: Any) -> Bundle:
    settings = subject.settings.load(None, parent, until=show_moment(cut), **flags)
    job = "refresh" if settings.refresh else "warm_start"
    return artifacts.bundle(
        f"{subject.data}-{subject.name}-{job}-{show_moment(cut)[:10]}",
        lambda bundle: bundle.training.get(job, {}).get("model_version") == parent.version,
        lambda path: train_bundle(subject.log(artifacts), settings, artifacts.device, path, parent=parent),
    )
