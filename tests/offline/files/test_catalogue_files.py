from contextlib import closing

import pytest

from ckv_models.errors import InputError
from ckv_offline.files.catalogue import read_catalogue
from ckv_offline.files.categories import read_categories
from ckv_store.base import open_store
from ckv_store.events import ItemUpdate, Listing
from ckv_store.items import pack_vector

UNNAMED = {"item": None, "tags": None, "hidden": None}


def tags(log, separator=None):
    return {update.item_id: update.tags for update in read_catalogue(log.path, UNNAMED, separator)}


@pytest.mark.parametrize(
    "first, second, none",
    [
        ("['adult', 'film noir']", "['kids']", "[]"),
        ('["adult","film noir"]', "kids", ""),
        ("['adult' 'film noir']", "['kids']", "[]"),
        ("[adult, film noir]", "[kids]", "[]"),
        ("('adult', 'film noir')", "('kids',)", "()"),
        ("{'adult', 'film noir'}", "{'kids'}", "set()"),
        ('{adult,"film noir"}', "{kids}", "{}"),
        ("[['adult'], ['film noir']]", "[['kids']]", "[[]]"),
    ],
)
def test_tags_printed_as_lists_are_read_as_lists(log, first, second, none):
    log.write(f"item_id\ttags\n1\t{first}\n2\t{second}\n3\t{none}\n")
    assert tags(log) == {"1": ("adult", "film noir"), "2": ("kids",), "3": ()}


def test_one_list_among_plain_cells_is_read_and_other_brackets_are_text(log):
    log.write("id\ttags\n1\ta|b\n2\t[18+]\n3\t['c', 'd']\n4\ta\n5\tb\n")
    assert list(tags(log).values())[:3] == [("a", "b"), ("[18+]",), ("c", "d")]


def test_an_items_category_is_the_first_of_a_printed_list(log):
    log.write("id\ttags\n1\t['a', 'b']\n2\tc|d\n3\t[]\n")
    assert read_categories(log.path, None) == {"1": "a", "2": "c"}


def test_tags_parted_by_commas_are_asked_about(log):
    log.write("id\ttags\n1\tadult, drama\n2\tdrama\n3\tkids\n")
    with pytest.raises(InputError, match=r"--tag-separator ',' if .* or --tag-separator '\|'"):
        tags(log)
    assert tags(log, ",")["1"] == ("adult", "drama")
    assert tags(log, "|")["1"] == ("adult, drama",)
    assert tags(log.write("id\ttags\n1\tHome, Garden\n2\tToys\n3\tBooks\n"))["1"] == ("Home, Garden",)


@pytest.mark.parametrize(
    "content, message",
    [
        ("id\ttags\n1\t[{'id': 5, 'name': 'adult'}]\n", "holds records"),
        ("id\ttags\n1\t['adult', 'dra\n2\tkids\n", "a list cut short"),
        ("id\ttags\n1\t[x('{adult', 'b']\n", "can't be cast"),
        ("SELECT 1 AS id, MAP {'adult': 1} AS tags", "holds maps"),
        ('{"id": [1, 2], "tags": ["a", "b"]}\n', "holds lists"),
        ("SELECT 3e7::FLOAT AS id, 'a' AS tags", "too large to be exact"),
    ],
)
def test_tags_that_would_be_misread_are_refused(log, content, message):
    with pytest.raises(InputError, match=message):
        tags(log.write(content))


@pytest.mark.parametrize("kids, nothing", [('["kids"]', "[]"), ('"kids"', '""')])
def test_a_field_that_is_left_out_keeps_its_value(log, tmp_path, kids, nothing):
    later = f'{{"id": 1, "hidden": false}}\n{{"id": 2, "tags": {kids}}}\n{{"id": 3, "tags": {nothing}}}\n'
    with closing(open_store(tmp_path / "store")) as store:
        for content in ("id,tags,hidden\n1,adult,true\n2,adult,true\n3,adult,true\n", later):
            store.update_items(read_catalogue(log.write(content).path, UNNAMED, None))
        listings = store.item_changes(0)[1]
    assert listings == {"1": Listing(("adult",)), "2": Listing(("kids",), True), "3": Listing((), True)}


@pytest.mark.parametrize(
    "content",
    [
        'item_id,title,vector\n1,"A, b","[0.5, -2e0]"\n2,,\n',
        "Item ID;Title;Vector\n1;A, b;[ 0.5 -2. ]\n2;;NA\n",
        'id\ttitle\tvector\n1\t"A, b"\t"[np.float32(0.5),\n np.float32(-2.0)]"\n2\t\t\n',
        "id\ttitle\tvector\n1\told\t{1,2}\n2\t\t\n1\tA, b\t0.5|-2\n",
        "item_id:token\tmovie_title:token_seq\tvector:float_seq\n1\tA, b\t0.5 -2\n2\t\t\n",
        '{"id": 1, "title": "A, b", "vector": [0.5, -2]}\n{"id": 2, "title": null}\n',
        "FROM (VALUES (1, 'A, b', [0.5, -2]::FLOAT[]), (2, NULL, NULL)) t(item_id, title, vector)",
    ],
)
def test_titles_and_vectors_are_read_however_they_were_saved(log, content):
    expected = [ItemUpdate("1", title="A, b", vector=pack_vector([0.5, -2])), ItemUpdate("2")]
    assert read_catalogue(log.write(content).path) == expected


@pytest.mark.parametrize(
    "cell, message",
    [
        *[(cell, "not finite") for cell in ("[1, NaN]", "[inf, -inf]", "[1e39, 0]")],
        *[(cell, "not a whole list") for cell in ("[1 ... 2]", "[1, 2", "[[1, 2]]", "0,5 0,1", "[1, null]")],
        ("[1, 2, 3]", "has 3 numbers, and others 2"),
        pytest.param("1 " * 4097, "the limit is 4096", id="long"),
    ],
)
def test_a_bad_vector_is_refused_by_its_items_name(log, cell, message):
    log.write(f"id\ttitle\tvector\nbad\tx\t{cell}\na\tx\t[1, 2]\nb\tx\t[3, 4]\n")
    with pytest.raises(InputError, match=f"item 'bad' .*{message}"):
        read_catalogue(log.path)
    assert read_catalogue(log.path, {"vector": "none"})[0] == ItemUpdate("bad", title="x")


def test_a_long_title_is_cut_and_an_unused_embedding_is_mentioned(log, caplog):
    [update] = read_catalogue(log.write(f"id,title,embedding\n1,x{'é' * 2000},1 2\n").path)
    assert update == ItemUpdate("1", title="x" + "é" * 1023)
    assert "cut to 2,048 bytes" in caplog.text and "--vector-col" in caplog.text
    assert read_catalogue(log.path, {"vector": "embedding"})[0].vector == pack_vector([1, 2])


def test_ids_that_became_floats_are_mentioned(log, caplog):
    assert tags(log.write("id,tags\n501.0,adult\n")) == {"501.0": ("adult",)}
    assert "such as '501.0' look reformatted" in caplog.text
