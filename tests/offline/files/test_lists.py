import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

T = 1_700_000_000
HISTORIES = {"ann": "71 72 73", "bo": "72"}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(items, times, header="user_id\titem_id\ttimestamp", pair="{}"):
    """Ann's events are listed out of order, so only their times can put them right."""
    return f"{header}\nann\t{items}\t{times}\nbo\t{pair.format(72)}\t{pair.format(T)}\n"


def events(item, time):
    return [{**item(i), **time(T + s)} for i, s in ((73, 2), (71, 0), (72, 1))]


TIMES = f"[{T + 2}, {T}, {T + 1}]"
TIMED = {
    "python": table("[73, 71, 72]", TIMES, pair="[{}]"),
    "python strings": table("['73', '71', '72']", TIMES, pair="['{}']"),
    "json": table('["73","71","7\\u0032"]', TIMES, pair="[{}]"),
    "numpy": table("[73 71 72]", TIMES.replace(",", ""), pair="[{}]"),
    "numpy strings": table("['73' '71' '72']", TIMES, pair="[{}]"),
    "numpy scalars": table("[np.int64(73), np.str_('71'), np.int64(72)]", TIMES, pair="[{}]"),
    "tuples": table("(73, 71, 72)", TIMES, pair="({},)"),
    "postgres": table("{73,71,72}", f"{{{TIMES[1:-1]}}}", pair="{{{}}}"),
    "some not in brackets": table("[73, 71, 72]", TIMES),
    "pandas times": table(
        "[73, 71, 72]",
        str([f"Timestamp('2023-11-14 22:13:2{s}+0000', tz='UTC')" for s in "201"]).replace('"', ""),
    ),
    "spaces": table("73 71 72", f"{T + 2} {T} {T + 1}"),
    "commas": table("73,71,72", TIMES[1:-1]),
    "bars and dates": table("73|71|72", "|".join(f"2023-11-14 22:13:2{s}" for s in "201")),
    "plural names": table("73;71;72", f"{T + 2};{T};{T + 1}", "user\titem_ids\ttimestamps"),
    "parquet": f"FROM (VALUES ('ann', [73, 71, 72], {TIMES}), ('bo', [72.0], [{T}])) t(user_id, items, ts)",
    "json lists": lines(
        {"user": "ann", "item": [73, 71, 72], "ts": [T + 2, T, T + 1]},
        {"user": "bo", "item": [72], "ts": [T]},
        {"user": "cy", "item": [], "ts": []},
    ),
    "json records": lines(
        {"user": "ann", "date": "2020-01-01", "seen": events(lambda i: {"sku": i}, lambda t: {"ts": t})},
        {"user": "bo", "date": "2020-01-01", "seen": [{"sku": 72, "ts": T}]},
    ),
    "deep records": lines(
        {"user": "ann", "a": {"b": events(lambda i: {"product": {"id": i}}, lambda t: {"time": t})}},
        {"user": "bo", "a": {"b": [{"product": {"id": 72}, "time": T}]}},
    ),
    "columns of lists": lines(
        {"user": ["ann", "ann", "bo", "ann"], "item": [73, 71, 72, 72], "ts": [T + 2, T, T, T + 1]}
    ),
}


@pytest.mark.parametrize("form", TIMED)
def test_lists_give_the_events_and_ids_that_rows_would(log, form):
    log.write(f"user,item,ts\nann,71,{T}\nann,72,{T + 1}\nann,73,{T + 2}\nbo,72,{T}\n").read()
    rows = log.events
    assert log.write(TIMED[form]).read() == HISTORIES
    assert log.events == rows


def test_a_basket_shares_its_rows_time_and_type_and_may_be_bought_again(log):
    basket = {"user": "ann", "event": "buy", "tags": ["x"], "items": [{"id": "b"}, {"id": "a"}]}
    assert log.write(lines(basket | {"ts": T + 9}, basket | {"ts": T})).read() == {"ann": "b a b a"}
    assert [(e.time // 10**6 - T, e.event_type) for e in log.events] == [(0, "buy")] * 2 + [(9, "buy")] * 2


def test_types_and_labels_beside_the_items_choose_among_them(log):
    seen = [{"aid": i, "ts": T + i, "type": kind} for i, kind in enumerate(("view", "buy", "view"))]
    assert log.write(lines({"session": 1, "events": seen})).read(event_types=("view",)) == {"1": "0 2"}
    assert log.write("user\titem\tratings\nann\t[7, 8, 9]\t[5, 1, 4]\n").read(min_label=4) == {"ann": "7 9"}


@pytest.mark.parametrize("mark", " |;,")
def test_text_that_may_be_a_list_is_asked_about(log, mark):
    cell = mark.join(("n1", "n2", "n3"))
    log.write(f"user\tseen\nann\t{cell}\nbo\tn2\n")
    assert log.follow(item_col="seen") == [{"ann": "n1 n2 n3", "bo": "n2"}, {"ann": cell, "bo": "n2"}]
    log.read(item_col="seen", list_separator=mark)
    assert len(log.events) == 4


@pytest.mark.parametrize(
    "cells", [("51 52 53", "52 53 54"), ("milk,tea", "tea,eggs"), ("1 502 503", "12 503")]
)
def test_lists_of_one_length_or_of_words_are_asked_about_too(log, cells):
    log.write("user\titem\nann\t{}\nbo\t{}\n".format(*cells))
    opened, whole = log.follow()
    assert (opened["ann"], whole["ann"]) == (cells[0].replace(",", " "), cells[0])


@pytest.mark.parametrize(
    "items",
    [
        ("Toy Story 2", "Up", "Matrix, The"),
        ("[deleted]", "(Hey, You)", "Song", "Other", "More"),
        ("{0A-1}", "{0A-2}"),
        ("1,234", "987"),
        ("Salt &amp; Pepper", "Oil"),
        ("artist 1|track 1", "artist 2|track 2"),
    ],
)
def test_ids_that_only_resemble_lists_stay_whole(log, items):
    log.write("user\titem\n" + "".join(f"ann\t{item}\n" for item in items)).read()
    assert tuple(event.item_id for event in log.events) == items


@pytest.mark.parametrize(
    "rows",
    [
        "ann\t1 2 3\t4\nbo\t\t2\n",
        "ann\t1 2 3\t4\nann\t1\t2\nbo\t\t2\nann\t1 2\t3\n",
        "ann\t1 2\t3\nann\t2 3\t4\nbo\t\t2\n",
    ],
)
def test_a_history_beside_its_next_item_counts_each_event_once(log, rows):
    whole, targets = log.write("user_id:token\titem_id_list:token_seq\titem_id:token\n" + rows).follow()
    assert whole == {"ann": "1 2 3 4", "bo": "2"}
    assert "1" not in targets["ann"]


@pytest.mark.parametrize(
    "content, options, message",
    [
        (table("[71, 72]", TIMES, pair="[{}]"), {}, "lists in item_id and timestamp differ in length"),
        (table("[1 2 3 ... 8 9]", T, pair="[{}]"), {}, "a list cut short"),
        (table("[{'id': 1}, {'id': 2}]", T, pair="[{}]"), {}, "holds records"),
        ("user\titem\nann\t[(1, 5), (2, 6)]\n", {}, "holds records"),
        ("user\titem\nann\t['a\\xa0b', 'c']\n", {}, "escapes"),
        ("user\titem\nann\t{3,1,{2}\n", {}, "'[3,1,{2]' can't be cast"),
        ("user\titem\nann\t[1, 2]\nbo\t[3, 4\n", {}, "a list cut short"),
        ("user\titem\nann\t[[1, 2], [3]]\n", {}, "has the list"),
        ("user\titem\n" + "ann\t1\n" * 2500 + "bo\t[1, 2]\n", {}, "has the list '[1, 2]'"),
        ("user\titem\nann\t[1, 2]\nann\t[1, 2, 3]\n", {}, "repeat the same history"),
        (
            "user\thistory\nann\tn1 n2\nann\tn1 n2\nbo\tn1\n",
            {"item_col": "history"},
            "repeat the same history",
        ),
        ("user\thistory\titem\nann\t1 2\t3\nann\t7 8\t9\n", {"item_col": "history"}, "do not continue"),
        (
            f"1\tann\t{T}\tn1 n2\tn3-1 n4-0\n2\tbo\t{T}\tn1\tn2-0 n5-0 n6-1\n",
            {},
            "column 4 and column 5 hold",
        ),
        ('{"user": [1, 2], "item": 3}\n', {}, "give each event its own row"),
    ],
)
def test_lists_that_cannot_be_opened_rightly_are_refused(log, content, options, message):
    assert message in log.write(content).refusal(**options)


@settings(max_examples=10, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.text("ab7,'\"é [", min_size=1, max_size=5).map("x{}x".format), min_size=1, max_size=4),
    st.sampled_from([repr, json.dumps]),
)
def test_any_ids_survive_being_printed_as_a_list(log, items, printed):
    log.write('user,item\nann,"{}"\n'.format(printed(items).replace('"', '""'))).read()
    assert [event.item_id for event in log.events] == items


@pytest.mark.parametrize("cells", [("milk bread eggs", "bread milk"), ("Milk Tea", "Tea Milk")])
def test_words_under_a_singular_name_are_asked_about(log, cells):
    log.write("user,item\nann,{}\nbo,{}\n".format(*cells))
    assert log.follow() == [{"ann": cells[0], "bo": cells[1]}] * 2
    log.read(list_separator="space")
    assert [event.item_id for event in log.events] == " ".join(cells).split()


def test_words_that_may_be_a_title_stay_whole_with_a_note(log):
    titles = ("Green Tea", "Tea Pot", "Coffee", "Pot of Green Tea", "Tea for the Pot")
    log.write("user,item\n" + "".join(f"ann,{title}\n" for title in titles)).read()
    assert tuple(event.item_id for event in log.events) == titles
    assert "'Green Tea' is taken as one item; if it is a list, pass --list-separator space" in log.notes
