import pytest

from ckv_models.errors import InputError
from ckv_models.rules import Rules
from ckv_offline.files.event_file import read_events
from ckv_offline.files.options import ReadOptions
from offline_logs import as_lists

LOG = """user;item;event_type;Rating
u;a;view;5
u;b;Buy;4,0
u;c;buy;3.5
u;d;buy;
u;e;;true
u;f;view;0
"""


@pytest.fixture
def read(tmp_path):
    def read(content=LOG, **options):
        (tmp_path / "e.csv").write_text(content)
        with read_events(tmp_path / "e.csv", ReadOptions(**options)) as file:
            read.rules, read.summary = file.rules, file.summary
            read.kept, read.all = (next(file.events(99, keep_all)) for keep_all in (False, True))
            return "".join(as_lists(file.histories())["u"])

    return read


@pytest.mark.parametrize(
    "options, items",
    [
        ({}, "abcdef"),
        ({"event_types": ("buy",)}, "bcde"),
        ({"label_col": "rating"}, "abce"),
        ({"min_label": 4.0}, "ab"),
        ({"min_label": -1.0}, "abcef"),
        ({"min_label": 4.0, "event_types": ("buy",)}, "b"),
    ],
)
def test_the_file_the_store_and_the_server_count_the_same_events(read, options, items):
    assert read(**options) == items
    rules, stored = read.rules, read.all
    assert "".join(event.item_id for event in read.kept) == items
    assert "".join(event.item_id for event in stored if rules.counts(event.event_type)) == items
    assert read(rules=rules) == items
    exported = "user,item,event_type\n" + "".join(f"u,{e.item_id},{e.event_type}\n" for e in stored)
    assert read(exported, rules=rules) == items
    assert [event.event_type for event in read.all] == [event.event_type for event in stored]


def test_a_label_travels_in_the_type_and_leaves_the_event_id_alone(read):
    read()
    ids = [event.event_id for event in read.all]
    read(min_label=4.0)
    assert [event.event_id for event in read.all] == ids
    assert [event.event_type for event in read.all] == [
        *("view;rating=5", "Buy;rating=4", "buy;rating=3.5", "buy;rating=", "rating=1", "view;rating=0")
    ]


def test_a_stored_label_can_be_given_a_new_threshold(read):
    assert read("user,item,event\nu,a,stars=3\nu,b,stars=5\nu,c,\n", min_label=4.0) == "bc"
    assert read.rules == Rules(label="stars", min_label=4.0)


def test_an_event_is_judged_only_on_what_it_carries():
    rules = Rules(event_types=("buy",), label="rating", min_label=4)
    assert all(map(rules.counts, ["", "buy", "BUY", "rating=4", "buy;rating=4.5", "buy;price=1"]))
    assert not any(map(rules.counts, ["view", "rating=3", "view;rating=5", "buy;rating=", "rating=false"]))


def test_a_rule_that_cannot_apply_is_reported(read):
    assert read("user,item\nu,a\n", rules=Rules(event_types=("buy",), label="rating")) == "a"
    assert "--type-col" in read.summary.describe() and "--label-col" in read.summary.describe()


@pytest.mark.parametrize(
    "content, options, message",
    [
        (LOG, {"event_types": ("bye",)}, "no row has the type bye; the commonest are buy, view"),
        (LOG, {"min_label": 6.0}, "a label that does not count"),
        (LOG, {"label_col": "event_type"}, "row 1 has 'view' as its label"),
        ("user,item\nu,a\n", {"min_label": 1.0}, "name it with --label-col"),
        ("user,item\nu,a\n", {"event_types": ("buy",)}, "name its column with --type-col"),
    ],
)
def test_a_mistaken_rule_is_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)
