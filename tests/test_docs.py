"""The manual as a whole: its links, its length, and the parts that are generated."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

from docgen import goals, performance, readme
from docgen.pages import pages

ROOT = Path(__file__).parents[1]
FOLDERS = (
    *("cli", "kernels", "loadtest", "models", "offline", "plugin", "proto", "server", "store"),
    *("deploy", "docs", "tools"),
)


def files(*suffixes):
    found = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    return sorted(path for path in found if path.suffix in suffixes)


def without_blocks(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    text, seen = without_blocks(page), Counter()
    found = set(re.findall(r'<a id="([^"]+)"', text))
    for heading in re.findall(r"(?m)^#+ (.*)", text):
        slug = re.sub(r"[^\w -]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def resolves(link, page):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    text = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    found = re.findall(r'\]\(([^)\s]+)[^)]*\)|(?:src|href)="([^"]+)"|(?m:^\[[^]]+\]: (\S+))', text)
    return [link for link in map("".join, found) if ":" not in link and not resolves(link, page)]


def test_the_check_of_links_tells_good_from_broken(tmp_path):
    (tmp_path / "b.md").write_text("# A `b`, c\n## Twice\n## Twice\n```sh\n# comment\n```\n")
    good = "[x](b.md#a-b-c) [`x`](b.md#twice-1) [x](#here) [x](https://example.com) `[x](code)`"
    bad = '[x](b.md#comment) ![x](c.png) [x](#gone) <img src="d.png">\n[x]: e.md'
    (tmp_path / "a.md").write_text(f"# Here\n{good} {bad}")
    assert broken_links(tmp_path / "a.md") == ["b.md#comment", "c.png", "#gone", "d.png", "e.md"]


def test_every_link_and_anchor_leads_somewhere():
    assert [f"{page.relative_to(ROOT)}: {link}" for page in files(".md") for link in broken_links(page)] == []


def test_the_manual_stays_under_18000_words():
    manual = [page for page in files(".md") if page.parent != ROOT / "docs/results"]
    assert 0 < sum(len(page.read_text("utf-8").split()) for page in manual) < 18_000


def test_the_pages_that_the_source_names_exist():
    named = [
        (str(path.relative_to(ROOT)), link)
        for path in [*files(".py", ".yml", ".yaml", ".sh", ".txt", ".proto", ".mk"), ROOT / "Makefile"]
        for link in re.findall(r"\bdocs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text("utf-8"))
    ]
    assert named and [pair for pair in named if not resolves(pair[1], ROOT / "README.md")] == []


def test_the_generated_pages_are_current():
    stale = [
        str(path.relative_to(ROOT)) for path, text in pages(ROOT).items() if path.read_text("utf-8") != text
    ]
    assert not stale, f"{', '.join(stale)} no longer match the code or the JSON: run `make docs`"


@pytest.fixture
def measured():
    return performance.load(ROOT / "docs")


def test_a_new_measurement_changes_its_table_verdict_and_hardware(measured, tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    for slowdown, verdict in ((1.11, "met"), (1.77, "**missed**")):
        rules = measured["rules"] | {"slowdown": slowdown, "machine": {"gpu": "A made-up card"}}
        (tmp_path / "docs/benchmarks/rules.json").write_text(json.dumps(rules))
        page = pages(tmp_path)[tmp_path / "docs/results/performance.md"]
        assert f"| {slowdown}× | 1.2× at most, {verdict} |" in page and "data; A made-up card." in page


def test_a_lead_whose_interval_reaches_zero_misses_its_goal(measured):
    lead = measured["quality"]["repeats/lastfm-100/default/collective"]["counting"]
    for low, verdict in ((0.01, "met"), (-0.01, "**missed**")):
        lead |= {"difference": 0.1, "interval_95": [low, 0.2]}
        [row] = re.findall(r".*counting.* on Last\.fm.*", goals.render(measured["quality"]))
        assert row.endswith(f"| {verdict} |")


def test_the_headline_says_if_its_times_are_of_other_bundles(measured):
    measured["lastfm-default-serve"]["model_version"] = "another"
    assert "timed on earlier bundles" in readme.headline(measured)
