"""Each refusal's advice is followed, and must give the right history."""

import json
import os
import subprocess
import sys

import pytest

T = 1_700_000_000

CHOICES = {
    "a user that is mostly empty": (
        "user_id,anonymous_id,item\n,v1,a\n,v1,b\nann,v2,c\n",
        [{"v1": "a b", "v2": "c"}, {"ann": "c"}],
    ),
    "a user that is mostly a placeholder": (
        "user_id,device id,item\nguest,d1,a\nguest,d2,b\nann,d2,c\n",
        [{"d1": "a", "d2": "b c"}, {"ann": "c", "guest": "a b"}],
    ),
    "a user that empties after the first rows": (
        "user,cookie,item\n" + "ann,c1,a\n" * 2000 + ",c2,b\n" * 2001,
        [{"c1": " ".join("a" * 2000), "c2": " ".join("b" * 2001)}, {"ann": " ".join("a" * 2000)}],
    ),
    "two users": (
        "account_id,uid,item\nshop,1,a\nshop,2,b\n",
        [{"shop": "a b"}, {"1": "a", "2": "b"}],
    ),
    "two items": ("user,product_id,sku\nann,p,p-s\nann,p,p-m\n", [{"ann": "p p"}, {"ann": "p-s p-m"}]),
    "items now in a list and now not": (
        '{"user": "ann", "e": {"sku": "a"}}\n{"user": "ann", "e": {"cart": [{"sku": "b"}]}}\n',
        [{"ann": "a"}, {"ann": "b"}],
    ),
    "mostly no item": ("user,item\nann,\nann,\nann,a\n", [{"ann": "a"}]),
    "mostly no time": (f"user,item,ts\nann,a,\nann,b,\nann,c,{T}\n", [{"ann": "a b c"}, {"ann": "c"}]),
    "numbered orders": (
        "user,item,add_to_cart_order,order_number\nann,c,1,10\nann,a,1,9\nann,b,2,9\n",
        [{"ann": "a b c"}, {"ann": "c a b"}],
    ),
    "steps within a day": (
        "user,item,date,step\nann,b,2024-05-01,2\nann,a,2024-05-01,1\n",
        [{"ann": "a b"}, {"ann": "b a"}],
    ),
    "a finer time": (
        "user,item,date,seen\nann,b,2024-05-01,2024-05-01 10:00\nann,a,2024-05-01,2024-05-01 09:00\n",
        [{"ann": "a b"}, {"ann": "b a"}],
    ),
    "a finer Unix time": (
        f"user,item,date,seen\nann,b,20231114,{T + 1}000\nann,a,20231114,{T}000\n",
        [{"ann": "a b"}, {"ann": "b a"}],
    ),
}


@pytest.mark.parametrize("doubt", CHOICES)
def test_each_flag_that_a_refusal_names_works(log, doubt):
    content, histories = CHOICES[doubt]
    assert log.write(content).follow() == histories


@pytest.mark.parametrize(
    "content",
    [
        "user_id,session_id,account_id,item_id,product_id\nann,1,x,a,p\nann,2,y,b,p\n",
        "customer_id,visitor_id,sku,isbn\nann,1,a,5\nann,1,b,6\n",
        "user,item,step\nann,a,1\nann,b,2\n",
        f"user,item,ts,position\nann,a,{T},2\nann,b,{T},1\n",
        "user,item,date,released\nann,a,2024-05-01,2020-01-01 10:00\nann,b,2024-05-01,2019-01-01 10:00\n",
        f"ann,a,cat-1,pv,{T}\nann,b,cat-2,buy,{T}\n,a,cat-1,pv,{T}\n",
        "| user | item |\n|---|---|\n| ann | a |\n| ann | b |\n",
        f"ann,a,4.5,{T}\nann,b,10,{T}\n",
    ],
)
def test_columns_that_leave_no_doubt_are_not_asked_about(log, content):
    assert log.write(content).read() == {"ann": "a b"}


def test_rows_that_a_rule_leaves_out_are_no_loss(log):
    log.write("user,item,event\nann,,page\nann,,page\nann,a,buy\n")
    assert log.read(event_types=("buy",)) == {"ann": "a"}


def test_an_event_id_that_items_share_is_refused(log):
    log.write("user,item,receipt\nann,a,1\nann,b,1\nann,c,1\n")
    assert log.follow(event_id_col="receipt") == [{"ann": "a b c"}]
    assert len({event.event_id for event in log.events}) == 3


@pytest.mark.parametrize(
    "row, user, item",
    [
        ("like,ann,{item},{time}", "2", "3"),
        ("{n},ann,{item},{time}", "2", "3"),
        ("ann,5,{item},{time}", "1", "3"),
        ("ann,{time},30.23,-97.79,{item}", "1", "5"),
        ("ann,{time},artist,{item}", "1", "4"),
    ],
)
def test_without_a_header_three_columns_that_could_be_ids_need_positions(log, row, user, item):
    log.write("".join(row.format(n=n, item=f"x{n}", time=f"2024-05-0{n + 1}") + "\n" for n in range(3)))
    assert f"column {item} (x0)" in (message := log.refusal()) and "--user-col and --item-col" in message
    assert log.read(user_col=user, item_col=item) == {"ann": "x0 x1 x2"}


RECORDS = 'orient="records"'


@pytest.mark.parametrize(
    "content, message",
    [
        ("7:\nann,3,2005-09-06\n8:\nann,4,2005-10-19\n", "lines such as '7:' head blocks"),
        ("7:\nann,3,2005-09-06\n", "head blocks"),
        (json.dumps({"user": {"5": "ann"}, "item": {"5": "a"}}), RECORDS),
        (json.dumps({"0": {"user": "ann", "item": "a"}}, indent=1), RECORDS),
        (json.dumps({"columns": ["user", "item"], "data": [["ann", "a"]]}), RECORDS),
        (json.dumps({f"user-{i}": ["a", "b"] for i in range(20)}), RECORDS),
        ('[["ann", "a"], ["bo", "b"]]', RECORDS),
        ('["ann", "a"]\n["bo", "b"]\n', RECORDS),
        ("-- dump\nINSERT INTO events VALUES (1, 2);\n", "SQL; export the table as CSV"),
        ('<?xml version="1.0"?>\n<e user="1" item="2"/>\n', "markup; save it as Parquet or CSV"),
        (b"Obj\x01 and so on", "Avro"),
        pytest.param(f"user,item,note\nann,a,{'x' * 3_000_000}\n", "more than 2 MiB", id="a long cell"),
        pytest.param("x" * 9_000_000, "more than 2 MiB", id="a long line"),
        pytest.param('user,item,note\nann,a,"' + "x\n" * 1_500_000 + '"\n', "2 MiB", id="a tall cell"),
    ],
)
def test_a_shape_that_is_not_read_is_named_whatever_the_flags(log, content, message):
    assert message in log.write(content).refusal()
    assert message in log.refusal(user_col="1", item_col="2")


def test_a_parquet_file_with_a_broken_footer_is_called_damaged(log):
    whole = log.write("SELECT 1 AS user, 2 AS item").path.read_bytes()
    assert "it is damaged" in log.write(whole[:-8] + b"\xff\xff\0\0PAR1").refusal()


def test_the_command_for_converting_python_dicts_works(log):
    log.write("".join(repr({"user": "ann", "item": item, "seen": True}) + "\n" for item in ("it's", "b")))
    command = log.refusal().partition("convert it with: ")[2].replace("FILE", "log")
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(command, shell=True, check=True, cwd=log.path.parent, env={"PATH": path})
    log.path = log.path.with_suffix(".jsonl")
    assert log.read() == {"ann": "it's b"}


def test_a_feedback_type_is_read_and_leaves_the_derived_ids_alone(log):
    log.write(f"feedback_type,user_id,item_id,time_stamp\nstar,ann,a,{T}\n").read(type_col="none")
    [untyped] = log.events
    log.read()
    assert log.events == [untyped._replace(event_type="star")]
