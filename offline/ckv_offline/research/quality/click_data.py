"""The public data sets, as labelled impressions."""

import numpy as np

from ckv_models.rules import Rules
from ckv_offline.data.impressions import Impressions, Labels
from ckv_offline.files.categories import read_categories
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from ckv_offline.files.sql import one_file, scratch_database
from ckv_offline.files.tables import explained
from ckv_offline.research.artifacts import ArtifactCache

_FIRST_GENRE = 5  # Of the columns of `u.item`.


def impressions_of(data: str, artifacts: ArtifactCache) -> Impressions:
    read = _kuairand if data.startswith("kuairand") else _movielens
    return artifacts.once(f"click/{data}", lambda: read(data, artifacts))


def _movielens(data: str, artifacts: ArtifactCache) -> Impressions:
    """A rating of 4 or more is a click, and a film's first genre is its category."""
    with read_events(artifacts.file(data, "ratings.dat", "u.data"), ReadOptions(min_label=4)) as file:
        impressions = file.impressions()
    films = artifacts.file(data, "movies.dat", "u.item")
    for line in filter(None, films.read_text("latin-1").split("\n")):
        if films.name == "movies.dat":
            film, _, genres = line.split("::")
            impressions.categories[film] = genres.partition("|")[0]
        else:
            cells = line.strip().split("|")
            impressions.categories[cells[0]] = str(cells[_FIRST_GENRE:].index("1"))
    return impressions


def _kuairand(data: str, artifacts: ArtifactCache) -> Impressions:
    """A history starts with the videos that the user watched at length before the log begins.

    The context is `tab`, the part of the app that showed a video.
    """
    log = artifacts.file(data, "log_standard_4_25_to_5_08_pure.csv.gz", "log_standard_4_25_to_5_08_pure.csv")
    earlier = artifacts.file(data, "user_sequences_before_0425.parquet")
    with scratch_database() as connection, explained(log):
        rows = connection.sql(
            f"""WITH shown AS (
                SELECT user_id, video_id, time_ms, row_number() OVER () AS place, tab,
                    is_click > 0 AS counts
                FROM read_csv({one_file(log)}))
            SELECT user_id, video_id, time_ms * 1000 AS time, tab, counts, labelled FROM (
                SELECT *, true AS labelled FROM shown UNION ALL
                SELECT user_id, unnest(long_watch_seq), last_time_ms,
                    generate_subscripts(long_watch_seq, 1), 0, true, false
                FROM read_parquet({one_file(earlier)}) WHERE user_id IN (SELECT user_id FROM shown))
            ORDER BY user_id, time_ms, labelled, place"""
        ).fetchnumpy()
    columns = {name: np.asarray(column) for name, column in rows.items()}
    users, columns["user"] = np.unique(columns["user_id"], return_inverse=True)
    videos, columns["item"] = np.unique(columns["video_id"], return_inverse=True)
    categories = read_categories(artifacts.file(data, "video_features_basic_pure.csv"), "tag")
    ids = [list(map(str, numbers.tolist())) for numbers in (users, videos)]
    tabs, tab = np.unique(columns["tab"], return_inverse=True)
    context = {"tab": Labels(list(map(str, tabs.tolist())), tab.astype(np.int32))}
    return Impressions.from_rows(
        ids[0], ids[1], columns, Rules(label="is_click"), categories, context=context
    )
