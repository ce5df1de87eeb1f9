import gzip

import pytest

T = 1_700_000_000


def parquet(item, time=T, user="'ann' AS user_id"):
    return f"SELECT {user}, {item} AS item_id, {time} AS ts"


FORMS = {
    "part.{}.parquet": parquet,
    "{}_0": parquet,
    "day={}/part-00000.snappy.pq": parquet,
    "part-{}.csv": lambda item: f"user_id,item_id,ts\nann,{item},{T}\n",
    "part-{}": lambda item: f"ann\t{item}\t{T}\n",
    "events ({}).json.gz": lambda item: gzip.compress(b'{"user": "ann", "item": %d}\n' % item),
}


@pytest.mark.parametrize("name", FORMS)
def test_parts_are_known_by_content_and_read_in_natural_order(log, name):
    for number in (10, 2, 1):
        log.write(FORMS[name](number), name.format(number))
    for other in ("_SUCCESS", ".part-1.crc", "README.md", "_temporary/0/part-9"):
        log.write("user,item\nbo,9\n", other)
    assert log.write("", "part-3").read() == {"ann": "1 2 10"}


def test_parts_may_differ_in_format_types_and_spelling(log):
    log.write(parquet("7.0::DOUBLE", "TIMESTAMP '2023-11-14 22:13:23'"), "1.parquet")
    log.write(parquet("'007'", (T + 2) * 1000), "2.parquet")
    log.write(parquet(2**53 + 1, "TIMESTAMPTZ '2023-11-14 23:13:21+01'", "'ann' AS \"userId\""), "3.parquet")
    log.write(f"TS;Item ID;User ID\n{T};x;ann\n", "4.csv")
    assert log.read() == {"ann": f"x {2**53 + 1} 007 7"}
    assert [event.time for event in log.events] == [(T + i) * 10**6 for i in range(4)]


def test_hive_partitions_are_columns_of_any_format(log):
    log.write("item\nb\n", "user=a%2Fb/date=2024-01-02/part-0.csv")
    log.write("SELECT 'a' AS item", "user=a%2Fb/date=2024-01-01/0")
    log.write("item\nc\n", "user=__HIVE_DEFAULT_PARTITION__/date=2024-01-01/part-0.csv")
    assert log.read() == {"a/b": "a b"}


def test_other_files_beside_parquet_parts_are_passed_over(log):
    log.write(parquet(1), "a.parquet").write(parquet(2), "b.parquet")
    log.write("SELECT 1 AS item_id, 'Pen' AS title", "items.parquet").write("item_id,tag\n1,x\n", "tags.csv")
    assert log.read() == {"ann": "1 2"}
    assert "tags.csv" in log.notes


@pytest.mark.parametrize(
    "part, content, message",
    [
        ("b.parquet", parquet(2, user="'ann' AS customer_id"), "b.parquet lacks the column user_id"),
        ("b.parquet", "SELECT 'ann' AS user_id, 2 AS item_id", "b.parquet lacks the column ts"),
        ("b.parquet", b"PAR1 cut short", "b.parquet"),
        ("b.parquet", b"", "b.parquet is empty"),
        ("b.parquet", parquet("3e7::FLOAT"), "too large to be exact"),
        ("b.parquet", parquet(2, f"{T}::FLOAT"), "ts holds floating-point numbers too large"),
        ("_delta_log/0.json", "{}", "a Delta table, whose log (_delta_log)"),
        ("inner/_delta_log/0.json", "{}", "a Delta table"),
        ("metadata/v1.metadata.json", "{}", "an Iceberg table"),
        (".hoodie/hoodie.properties", "", "a Hudi table"),
    ],
)
def test_a_folder_that_would_lose_or_revive_events_is_refused(log, part, content, message):
    assert message in log.write(parquet(1), "a.parquet").write(content, part).refusal()


def test_a_partition_of_a_delta_table_is_refused_too(log):
    log.write(parquet(1), "day=1/a.parquet").write("{}", "_delta_log/0.json")
    log.path /= "day=1"
    assert "export its current rows" in log.refusal()


def test_only_the_parts_that_a_spark_stream_committed_count(log):
    log.write(parquet(1), "a.parquet").write(parquet(2), "b.parquet")
    log.write('v1\n{"path":"s3://bucket/log/b.parquet","action":"add"}', "_spark_metadata/0")
    assert log.read() == {"ann": "2"}


@pytest.mark.long
def test_a_thousand_parts_keep_their_order(log):
    for part in range(1100):
        log.write("user,item\n" + "".join(f"ann,{part}-{i}\n" for i in range(3)), f"part-{part}.csv")
    assert log.read()["ann"].split() == [f"{part}-{i}" for part in range(1100) for i in range(3)]
