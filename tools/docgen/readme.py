"""The README's figures. `measured` has each file of docs/benchmarks, by its name."""

from ckv_offline.research.markdown import table
from docgen.goals import LOGS, best_counting, kept
from docgen.performance import Results
from docgen.performance_tables import TRAINED, calls, figure, hardware

_RIVALS = {"short-full": "fp16", "2-bits": "2-bit", "1-bit": "1-bit"}


def headline(measured: Results) -> str:
    cells = {name.removeprefix("repeats/lastfm-100/"): cell for name, cell in measured["quality"].items()}
    serves, rows = {model: measured[f"lastfm-{model}-serve"] for model in TRAINED}, []
    for model, serve in serves.items():
        pair = ours, _ = cells[f"{model}/collective"], cells[f"{model}/full"]
        rows.append(
            [
                f"{ours['window']:,} / {ours['history']:,}" + " (default)" * (model == "default"),
                " / ".join(f"{cell['model']['ndcg@10']:.3f}" for cell in pair),
                " / ".join(f"{cell['resident_bytes_per_user']:,}" for cell in pair),
                calls(serve),
            ]
        )
    for name, kind in _RIVALS.items():
        rival = cells[f"default/{name}"]
        title = f"Rival: {kind} KV, {rival['window']} / {rival['history']:,}"
        rows.append([title, f"{rival['model']['ndcg@10']:.3f}", "", ""])
    rows.append(["Rival: counting", f"{best_counting(cells['default/collective']):.3f}", "", ""])
    same = all(s["model_version"] == cells[f"{m}/collective"]["model_version"] for m, s in serves.items())
    return (
        f"SASRec on Last.fm plays, collective / full cache. Attention reads the *window*, and a head that "
        "scores the user's own items reads the *history*. The KV rivals have the third row's memory. "
        f"Calls are unary gRPC, each storing an event, on one {hardware(serves.values())} core"
        + ("." if same else ", timed on earlier bundles of the same shapes.")
        + "\n\n"
        + table(("Window / history", "NDCG@10", "Bytes a user", "Calls a CPU-second"), rows)
    )


def highlights(measured: Results) -> str:
    quality, step, memory = measured["quality"], measured["step"], measured["memory"]
    films = quality["next-item/ml-1m/sasrec/collective"]
    twin = quality["click/kuairand-pure-2w/twin/full"]
    logs = {name: quality[f"repeats/{data}/default/collective"] for data, name in LOGS.items()}
    process = memory["process_bytes"] / memory["users"] / memory["full_kv_bytes_per_user"]
    codes = films["bytes_per_event"] / films["fp16_bytes_per_event"]
    rows = {
        "Codes, as a share of fp16 K and V": f"{codes:.2%}",
        "NDCG@10 on MovieLens-1M": f"{films['ndcg@10']:.4f}, or {kept(films):.1%} of the full cache's",
        "NDCG@10 over the best counting": ", ".join(
            f"{log['counting']['difference'] / best_counting(log):+.1%} on {name}"
            for name, log in logs.items()
        ),
        "Click AUC / GAUC on KuaiRand": "{auc:.3f} / {gauc:.3f}; ".format(**twin)
        + "logistic regression {auc:.3f} / {gauc:.3f}".format(**twin["regression"]),
        f"Process memory, {memory['users']:,} users": f"{process:.2%} of their fp16 K and V",
        "A model step with item search, without gRPC or the store": (
            f"{figure(step['speedup'])}× our tuned full cache, "
            f"{figure(step['speedup_over_eager_torch'])}× eager torch"
        ),
        "A request of a batch call, through gRPC and the store": (
            f"{figure(measured['batch']['speedup'])}× our full cache"
        ),
    }
    return (
        f"{table(('Measure', 'Result'), rows.items())}\n\nThe last three have synthetic weights and "
        f"{step['shape']['window']:,} events a user, on one {hardware([step, measured['batch']])} core."
    )
