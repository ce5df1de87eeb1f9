"""A table in memory gives the events and ids that a file of it does."""

import subprocess
import sys

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ckv_models.errors import InputError
from ckv_offline.files.catalogue import read_catalogue
from ckv_offline.files.event_file import read_events
from ckv_offline.files.frames import Frame

TEXT = """user,item,time
7,007,2024-05-01T12:00:00Z
8,NA,2024-05-01T11:00:00Z
,7,2024-05-01
7,7,2024-05-01T10:00:00.5Z
"""
PLAIN = pd.DataFrame(
    {
        "user": [7, 8, None, 7],  # So floats.
        "item": ["007", "NA", "7", "7"],
        "time": pd.to_datetime([line.split(",")[2] for line in TEXT.split()[1:]], utc=True, format="ISO8601"),
    }
)


def events(source):
    with read_events(source) as file:
        return [event for batch in file.batches() for event in batch.events()]


@pytest.mark.parametrize(
    "table",
    [
        PLAIN,
        PLAIN.astype({"user": "Int64", "item": "category"}),
        PLAIN.assign(item=pd.Series(["007", "NA", 7, 7], dtype=object)),
        PLAIN.assign(time=PLAIN.time.dt.tz_convert("Asia/Tokyo")).set_index("time"),
        PLAIN.assign(time=PLAIN.time.dt.tz_localize(None)).set_index("user", drop=False),
        PLAIN.set_axis([0, 1, 2], axis=1),
        PLAIN.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(PLAIN).with_columns(pl.col("item").cast(pl.Categorical)),
        pa.concat_tables([pa.table(PLAIN).slice(0, 1), pa.table(PLAIN).slice(1)]),
    ],
    ids=["pandas", "categories", "objects", "index", "both", "unnamed", "backed", "polars", "chunks"],
)
def test_each_kind_of_table_reads_as_the_file_does(table, log):
    assert events(Frame(table)) == events(log.write(TEXT).path) != []


def test_rows_keep_their_order_and_lists_are_opened():
    table = (
        pd.DataFrame({"user": "a", "items": [["x", "y"], ["z"]]}).iloc[::-1].rename(columns={"items": "item"})
    )
    assert [event.item_id for event in events(Frame(table))] == ["z", "x", "y"]
    with pytest.raises(InputError, match="holds no events"):
        events(Frame(PLAIN[:0]))


def tags(source, *columns, **named):
    return {update.item_id: update.tags for update in read_catalogue(source, named, tag_cols=columns)}


def test_named_columns_become_tags(log):
    log.write('id,Brand,category,size\n1,"Dolce, Gabbana",a| b,7\n2, NA ,,\n3,,"[\'c\']",8\n')
    assert tags(log.path, "brand", "4") == {
        "1": ("a", "b", "brand:Dolce, Gabbana", "size:7"),
        "2": ("brand:NA",),
        "3": ("c", "size:8"),
    }
    assert tags(log.path, "category") == {"1": ("category:a", "category:b"), "2": (), "3": ("category:c",)}
    table = pd.DataFrame({"id": [1, 2], "size": [7, None], "sale": [True, False], "fits": [["s", "m"], []]})
    assert tags(Frame(table), "size", "sale", "fits") == {
        "1": ("size:7", "sale:true", "fits:s", "fits:m"),
        "2": ("sale:false",),
    }
    with pytest.raises(InputError, match="--tag-cols: there is no column 'colour' among id, Brand"):
        tags(log.path, "colour")
    log.write('{"id": "1", "brand": "x"}\n{"id": "2", "hidden": true}\n')
    assert tags(log.path, "brand") == {"1": ("brand:x",), "2": None}


def test_a_log_is_read_in_a_notebook_without_widgets(log):
    """There DuckDB refuses to have its progress bar turned on, or off."""
    script = f"""
import pathlib, sys, types
shell = types.SimpleNamespace(config={{"IPKernelApp": {{}}}})
sys.modules.update(IPython=types.SimpleNamespace(get_ipython=lambda: shell), ipywidgets=None, ipykernel=sys)
from ckv_offline.files.event_file import read_histories
assert read_histories(pathlib.Path({str(log.write(TEXT).path)!r})).user_ids == ["7", "8"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
