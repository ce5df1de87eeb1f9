"""The tables of docs/results/trials.md."""

from collections.abc import Iterator
from statistics import fmean

from ckv_offline.research.markdown import table
from docgen.performance import Results
from docgen.performance_tables import Result, figure, verdict, with_hardware

_PARSERS = ("event-files", "catalogue-files", "plans", "saved-codes")
_LAYERS = {
    "reference": "SASRec, default code",
    "reference-hstu": "HSTU, default code",
    "reference-paper": "SASRec, the paper's code",
}
_OVERLOADS = ("batched", "batched-hurried", "unary", "unary-hurried", "unary-hurried-bounded")
_NOT_STATUSES = ("goodput", "p50_ms", "p99_ms")


def _agreement(trial: Result) -> str:
    return (
        f"Of {trial['checked']:,} replies checked, {trial['within_1e-4']:,} were within 1e-4, "
        f"and the largest gap was {trial['largest_gap']:.0e}."
    )


def _crashes(kills: Result, disk: Result, swaps: Result, small: Result) -> str:
    memory = [size / 1e6 for size in swaps["memory_bytes"]]
    rows = {
        f"{kills['kills']} `kill -9` during ingest, with six retrying clients": (
            f"All {kills['events']:,} acknowledged events were stored once. "
            f"{kills['stored_before_a_retry']:,} had been stored before a retry."
        ),
        f"A small disk filled and freed {disk['cycles']} times"
        if disk["real_disk"]
        else "A limit on file size reached and lifted": (
            f"Writes got `UNAVAILABLE`, and reads were served. All {disk['events']:,} events were kept, "
            "with no restart."
        ),
        f"{swaps['swaps']} swaps from one path under load": (
            f"None of {swaps['requests']:,} requests failed. {_agreement(swaps)} "
            f"Memory went from {memory[1]:.0f} to {memory[-1]:.0f} MB."
        ),
        f"{small['users']:,} users in a cache that held {small['held']:,.0f}, against one that held all": (
            f"Saved codes were loaded {small['loads']:,.0f} times. {_agreement(small)}"
        ),
    }
    return with_hardware(table(["Trial", "Result"], rows.items()), kills, disk, swaps, small)


def _overload(*trials: Result) -> str:
    rows = []
    for trial in trials:
        during, peaks, pending = trial["during"], trial["peaks"], trial["max_pending_calls"]
        calls = f"Batches of {trial['per_call']}" if trial["per_call"] > 1 else "Unary"
        share = during["goodput"] / fmean(peaks)
        excess = {code: count for code, count in during.items() if code not in ("OK", *_NOT_STATUSES)}
        shares = {code: count / sum(excess.values()) for code, count in sorted(excess.items())}
        rows.append(
            [
                f"{calls}, `--max-pending-calls {pending}`" if pending else calls,
                f"{trial['deadline_ms']:,}",
                " and ".join(f"{peak:,}" for peak in peaks),
                f"{during['goodput']:,}: {share:.0%}",
                verdict("85%", share >= 0.85),
                ", ".join(f"{part:.0%} `{code}`" for code, part in shares.items() if part > 0.005),
                f"{max(trial['memory_bytes']) / 1e6:.0f}",
                figure(trial["before"]["p50_ms"]),
                figure(during["p50_ms"]),
                ", ".join(figure(spell["p50_ms"]) for spell in trial["after"].values()),
            ]
        )
    header = ["Calls", "Deadline, ms", "Peak rates", "Goodput", "Goal", "The excess got", "Most MB"]
    return with_hardware(table([*header, "Median ms before", "During", "In each 2 s after"], rows), *trials)


def _neighbours(stream: Result, calls: Result, bot: Result) -> str:
    def row(name: str, calm: Result, crowded: Result, goal: int | None = None) -> list[str]:
        ratio = crowded["p99_ms"] / calm["p99_ms"]
        met = verdict(f"{goal}× at most", ratio <= goal) if goal else ""
        return [name, figure(calm["p99_ms"]), figure(crowded["p99_ms"]), f"{ratio:.1f}×", met]

    rows = [
        row(f"Anonymous sessions of 1,000 events, {how}", trial["calm"], trial["crowded"], 3)
        for how, trial in {"in a stream": stream, "in unary calls": calls}.items()
    ]
    rows += [
        row(f"A bot with {bot['events']:,} events, {act}", bot["others"]["idle"], others)
        for act, others in bot["others"].items()
        if act != "idle"
    ]
    header = ["Beside", "Warm users' p99 alone, ms", "Beside it", "Ratio", "Goal"]
    return with_hardware(table(header, rows), stream, calls, bot)


def _random(sqlite: Result, valkey: Result) -> str:
    rows = [
        [
            name,
            *(f"{trial[key]:,}" for key in ("kills", "interrupted", "operations")),
            f"{trial['equal']:,} of {trial['equal'] + trial.get('flipped', 0):,}",
        ]
        for name, trial in {"SQLite": sqlite, "Valkey": valkey}.items()
    ]
    header = ["Store", "Kills", "Of them, calls cut off", "Operations", "Replies equal to the reference's"]
    return with_hardware(table(header, rows), sqlite, valkey)


def _fuzzing(*trials: Result) -> str:
    names = [parser.replace("-", " ").capitalize() for parser in _PARSERS]
    return with_hardware(
        table(["Parser", *names], [["Rounds", *(f"{t['rounds']:,}" for t in trials)]]), *trials
    )


def _envoy(trial: Result) -> str:
    rows = [
        [name, f"{sum(statuses.values()):,}"]
        + [f"{statuses.get(code, 0):,}" for code in ("UNAVAILABLE", "CANCELLED")]
        for name, statuses in {
            "With event ids, retried by the client or by Envoy": trial["with_ids"],
            "Without, which nobody may retry": trial["without_ids"],
        }.items()
    ]
    stored = f"All {trial['acknowledged']:,} acknowledged events were stored, and none twice."
    header = [f"Calls during {trial['kills']} kills", "Sent", "`UNAVAILABLE`", "`CANCELLED`"]
    return with_hardware(f"{table(header, rows)}\n\n{stored}", trial)


def _size(size: Result) -> str:
    measured, fleets = size["figures"], (size, size["full_cache"])
    rows = [
        [
            "A resident user",
            f"{measured['bytes_per_user'] / 1e3:.1f} kB, all in",
            f"{measured['full_kv_bytes_per_user'] / 1e6:.2f} MB, K and V alone",
        ],
        ["All users", *(f"{figure(fleet['resident_bytes'] / 1e12)} TB" for fleet in fleets)],
        ["Replicas to hold them", *(f"{fleet['replicas_for_memory']:,}" for fleet in fleets)],
        ["Replicas for the rate", *(f"{fleet['replicas_for_rate']:,}" for fleet in fleets)],
        ["Memory of each", *(f"{fleet['memory_bytes_per_replica'] / 1e9:.1f} GB" for fleet in fleets)],
    ]
    return (
        f"It measured a peak of {measured['replica_rate']:,.0f} requests a second, a process of "
        f"{measured['process_bytes'] / 1e6:.0f} MB, and {1000 * measured['rebuild_seconds']:.0f} ms to "
        f"encode a user.\n\n{table(['', 'Codes', 'A full cache, if it were as fast'], rows)}\n\n"
        f"One copy of the events takes {size['stored_event_bytes'] / 1e12:.0f} TB of Valkey's memory. "
        f"Encoding every user again takes {size['rebuild_replica_hours']:,.0f} replica-hours, which is "
        f"{size['hours_to_warm_after_retrain'] / 24:.1f} days of this fleet at the default "
        "`--rebuild-percent`."
    )


def _valkey(replicas: Result, killed: Result, frozen: Result) -> str:
    def outage(trial: Result) -> str:
        first, *later = trial["refusal_seconds"]
        return (
            f"The first refusal took {1000 * first:,.0f} ms, and the next {len(later)} at most "
            f"{1000 * max(later):,.0f}. It served {trial['serving_seconds']:.1f} s after Valkey's return, "
            f"and was ready after {trial['ready_seconds']:.1f} s."
        )

    rows = {
        f"Write on one replica and read on another, {replicas['writes']:,} times": (
            "Never stale: every reply was within 1e-4 of the model's forward pass over the whole log."
        ),
        "Valkey killed, then started again": outage(killed),
        "Valkey frozen, then resumed, with a `timeout` of 2 s": outage(frozen),
    }
    return with_hardware(table(["Trial", "Result"], rows.items()), replicas, killed, frozen)


def _failover(plain: Result, cut_off: Result) -> str:
    rows = [
        [
            name,
            *(f"{lost} of {trial['acknowledged'][ack]:,}" for ack, lost in trial["lost"].items()),
            f"{trial['resumed_seconds']:.1f} s",
            f"{trial['checked']:,}",
        ]
        for name, trial in {"Primary killed": plain, "Replica cut off, then primary killed": cut_off}.items()
    ]
    modes = [f"`{ack}`" for ack in plain["lost"]]
    header = ["Acknowledged events lost", *modes, "Serving again after", "Replies checked"]
    return with_hardware(table(header, rows), plain, cut_off)


def _compiled(compiled: Result) -> str:
    """A shape's first launch is the attention on its usual code."""
    found: dict[str, dict[str, Result]] = {}
    for launch in compiled["launches"]:
        found.setdefault(launch["triton"], {}).setdefault(launch["shape"], launch)

    def cells(shape: str) -> Iterator[str]:
        for key in ("instructions", "registers"):
            yield " / ".join(f"{launches[shape][key]:,}" for launches in found.values())

    header = ["Layer", f"Warp instructions, Triton {' / '.join(found)}", "Registers"]
    return table(header, [[name, *cells(shape)] for shape, name in _LAYERS.items()])


def tables(measured: Results) -> dict[str, str]:
    def trials(*names: str) -> list[Result]:
        return [measured[f"trials/{name}"] for name in names]

    return {
        "crashes": _crashes(*trials("kills", "full-disk", "swaps", "small-cache")),
        "overload": _overload(*trials(*(f"overload-{name}" for name in _OVERLOADS))),
        "neighbours": _neighbours(*trials("flood-stream", "flood-calls", "bot")),
        "random-operations": _random(*trials("random-sqlite", "random-valkey")),
        "fuzzing": _fuzzing(*trials(*(f"fuzz-{parser}" for parser in _PARSERS))),
        "envoy": _envoy(*trials("envoy")),
        "size": _size(measured["size"]),
        "valkey": _valkey(*trials("two-replicas", "valkey-killed", "valkey-frozen")),
        "failover": _failover(*trials("failover", "failover-cut-off")),
        "compiled": _compiled(measured["compiled"]),
    }
