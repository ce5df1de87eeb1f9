"""report.html. Every value is escaped, since item ids are users' text."""

from typing import Any

import jinja2

from ckv_models.config import LayerCode
from ckv_offline.compression.plan import describe
from ckv_offline.research.studies.finding import Finding
from ckv_offline.research.studies.report.first_screen import HEADINGS
from ckv_offline.research.studies.report.plots import image_url


def render(results: dict[str, Any], findings: dict[str, Finding], codes: tuple[LayerCode, ...]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    images = {name: image_url(finding.plot) for name, finding in findings.items() if finding.plot}
    return environment.get_template("page.html").render(
        results, images=images, codes=codes, describe=describe, headings=HEADINGS
    )
