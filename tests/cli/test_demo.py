import json
import subprocess
import sys

import pytest

from ckv.demo import describe


@pytest.mark.long
def test_the_demo_does_the_whole_job_and_history_matters(tmp_path):
    run = subprocess.run(
        [sys.executable, "-m", "ckv", "demo", "--json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    ndcg = {
        name: result["quality"][name]["ndcg@10"] for name in ("model", "full", "last_item_only", "popularity")
    }
    assert ndcg["model"] > 0.9 * ndcg["full"] and ndcg["model"] > 1.5 * max(
        ndcg["last_item_only"], ndcg["popularity"]
    )
    assert result["kv_bytes_per_event"] / result["full_kv_bytes_per_event"] <= 0.008
    assert len(result["recommendations"]) == 5 and not set(result["recommendations"]) & set(result["history"])
    assert sum(item.startswith("topic07") for item in result["new_user_after_events"]) >= 3
    assert result["load"]["requests"] > 0 and result["load"]["errors"] == 0
    assert "synthetic" in describe(result)
    assert not list(tmp_path.iterdir())
