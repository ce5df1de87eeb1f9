import json

import numpy as np
import pytest
from click.testing import CliRunner

from ckv import insights
from ckv_models.errors import InputError
from ckv_offline.insights.onboarding import choose_questions, onboard
from ckv_offline.insights.onboarding_trial import simulate
from ckv_offline.insights.tastes import Tastes
from offline_logs import as_lists, histories_of

# Four tastes. Everyone has item 0, 1 is a coin toss, 2 and 3 split the tastes alike, and 4 the other way.
HAS = np.array([[1, 0.5, 1, 1, 1], [1, 0.5, 1, 1, 0], [1, 0.5, 0, 0, 1], [1, 0.5, 0, 0, 0]])
TASTES = Tastes(np.arange(5), HAS.clip(1e-6, 1 - 1e-6).astype(np.float32))


def test_questions_halve_the_tastes_and_skip_the_certain_the_random_and_the_repeated():
    questions = choose_questions(TASTES, {}, 9)
    assert {question.item for question in questions[:2]} in ({2, 4}, {3, 4})
    assert [question.bits for question in questions] == pytest.approx([1, 1, 0, 0, 0], abs=1e-3)
    assert sorted(question.item for question in questions) == [0, 1, 2, 3, 4]


def test_answers_narrow_the_tastes():
    assert TASTES.posterior({2: True, 4: False}) == pytest.approx([0, 1, 0, 0], abs=1e-4)
    [question] = choose_questions(TASTES, {2: False}, 1)
    assert question == pytest.approx((4, 1, 0.5), abs=1e-3)


def test_many_questions_tell_no_more_than_there_is_to_know():
    bits = np.arange(1024)[:, None] >> np.arange(10) & 1
    tastes = Tastes(np.arange(20), np.tile(bits, 2).clip(1e-6, 1 - 1e-6).astype(np.float32))
    gains = [question.bits for question in choose_questions(tastes, {}, 12)]
    assert gains == pytest.approx([1] * 10 + [0, 0], abs=1e-3)


def test_the_command_turns_answers_into_a_request_for_that_taste(collective, log_file, tmp_path):
    collective.save(tmp_path / "model")
    line = f"{tmp_path}/model {log_file} --k 3 --yes topic03-00 --yes topic03-01 --no trend-00 --json"
    result = json.loads(CliRunner().invoke(insights.onboarding, line, catch_exceptions=False).stdout)
    asked, allowed = [item["item_id"] for item in result["items"]], result["request"]["allow"]["item_ids"]
    assert len(set(asked)) == 3 and not {"topic03-00", "topic03-01", "trend-00"} & {*asked, *allowed}
    assert result["request"]["events"] == [{"item_id": "topic03-00"}, {"item_id": "topic03-01"}]
    assert sum(item.startswith("topic03") for item in allowed) >= 5


@pytest.mark.parametrize(
    ("yes", "no", "message"),
    [(["unknown"], [], "does not know the item 'unknown'"), (["trend-00"], ["trend-00"], "both answers")],
)
def test_impossible_answers_are_refused(collective, log, yes, no, message):
    with pytest.raises(InputError, match=message):
        onboard(collective, log, 5, yes, no, 10)


def test_informative_questions_win_where_popular_items_tell_nothing(collective, log):
    users = {
        user: [f"trend-{number:02}" for number in range(5)]
        + [f"topic{number % 16:02}-{item:02}" for item in range(12)]
        + [f"topic{16 + number % 16 // 2:02}-00", f"topic{16 + number % 16 // 4:02}-01"]
        + [f"topic{16 + number % 16 // 8:02}-02"]
        for number, user in enumerate(log.user_ids[:320])
    }
    result = simulate(collective, histories_of(users), 5, None)
    rows = {(row["asking"], row["list"]): row for row in result["comparisons"]}
    assert (result["prior_users"], rows["none", "request"]["users"]) == (160, 160)
    assert rows["one_at_a_time", "request"]["interval_95"][0] > 0.3


def test_new_users_are_kept_out_of_the_prior_and_must_be_enough(collective, log):
    users = as_lists(log)
    first = histories_of({user: users[user] for user in log.user_ids[:100]})
    assert simulate(collective, log, 1, first)["prior_users"] == 700
    with pytest.raises(InputError, match="none is left to learn from"):
        simulate(collective, log, 1, log)
    with pytest.raises(InputError, match="needs 30 held-out users, and there are 1"):
        simulate(collective, log, 1, histories_of({"new": users["user-0"]}))
