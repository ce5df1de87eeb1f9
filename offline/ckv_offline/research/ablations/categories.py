"""The ablation for category dropout. Only click models read categories, so it trains its own."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from ckv_offline.data.impressions import Impressions
from ckv_offline.data.periods import Periods
from ckv_offline.metrics.clicks import auc, auc_interval
from ckv_offline.research.ablations.context import AblationContext
from ckv_offline.research.ablations.row import Row
from ckv_offline.research.ablations.verdict import Contrast, verdict
from ckv_offline.research.artifacts import Saved
from ckv_offline.research.quality.click_data import impressions_of
from ckv_offline.tasks.click.evaluation import click_model
from ckv_offline.tasks.click.logits import model_logits
from ckv_offline.tasks.click.settings import ClickSettings
from ckv_offline.tasks.click.training import train
from ckv_offline.training.methods import Methods
from ckv_offline.training.task import job_identity

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_RATE = 0.25
_EPOCHS = 3


def category_dropout(context: AblationContext) -> Iterator[Row]:
    folder = context.events.parent
    if not any((folder / films).is_file() for films in ("u.item", "movies.dat")):
        log.info("methods: skipping category-dropout, which needs a log in a MovieLens folder")
        return
    impressions = impressions_of(folder.name, context.artifacts)
    ours, control = (_logits(context, impressions, rate) for rate in (_RATE, 0.0))
    cases = _cases(impressions, Periods.choose(impressions, None))

    def contrast(part: str, given: str, chance: float = 0.0) -> Contrast:
        new, old = (logits[f"{part} {given}"].numpy() for logits in (ours, control))
        mine, theirs = (auc(logits, cases[part].clicked) - chance for logits in (new, old))
        low, high = auc_interval(new, old, cases[part])
        return Contrast(mine, theirs, low, high, lower_is_better=False)

    aim, quality = contrast("validation", "without", chance=0.5), contrast("validation", "with")
    yield Row(
        method=f"`category_dropout = {_RATE}`",
        control="no dropout",
        code=f"{ClickSettings.model}, full cache",
        aim_name="AUC − 0.5 with no categories",
        aim=aim,
        quality_name="AUC",
        quality=quality,
        divergence=None,
        verdict=verdict(aim, quality, None),
        test=contrast("test", "with"),
    )


def _logits(context: AblationContext, impressions: Impressions, rate: float) -> dict[str, Tensor]:
    settings = ClickSettings(
        kv="full",
        seed=context.settings.seed,
        epochs=_EPOCHS,
        patience=_EPOCHS,
        methods=Methods(category_dropout=rate),
    )

    def run() -> Saved:
        bundle = train(impressions, settings, _CPU)
        cases = _cases(impressions.known_to(bundle.item_index), Periods.of(bundle, impressions))
        model, found = click_model(bundle), {}
        for given, categories in (("with", model.categories), ("without", 0 * model.categories)):
            model.categories = categories
            for part, held in cases.items():
                found[f"{part} {given}"] = torch.from_numpy(model_logits(model, held))
        return found, {}

    return context.saved(f"clicks-category_dropout={rate}", job_identity(impressions, settings), run)[0]


def _cases(impressions: Impressions, periods: Periods) -> dict[str, Impressions]:
    validation = periods.validation(impressions, ClickSettings.holdout_users)
    return {"validation": validation, "test": periods.test(impressions)}
