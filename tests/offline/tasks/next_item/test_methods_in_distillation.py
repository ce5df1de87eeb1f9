import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

from ckv.methods import methods as command
from ckv_models.bundle import Bundle
from ckv_models.config import choose_codes
from ckv_models.errors import InputError
from ckv_models.pool import Pool
from ckv_offline.files.event_file import read_histories
from ckv_offline.pipeline import compress
from ckv_offline.research.ablations.run import ABLATIONS
from ckv_offline.tasks.next_item.activations import sample_activations
from ckv_offline.tasks.next_item.batches import Pieces
from ckv_offline.tasks.next_item.compression import start_student
from ckv_offline.tasks.next_item.methods.tail_clip import clip_private
from ckv_offline.tasks.next_item.methods.user_choice import chosen_users, pool_gradients
from ckv_offline.tasks.next_item.objectives import Distillation, SoftmaxLoss
from ckv_offline.tasks.next_item.training import train as train_full
from ckv_offline.training.checkpoint import Checkpoint, Checkpoints
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings
from offline_logs import CPU, same_weights

SMALL = Settings(width=8, window=20, epochs=1, distill_epochs=1, code="paper")


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("synthetic") / "events.csv", np.random.default_rng(0)
    rows = [
        f"{user},{int(60 * rng.random() ** 2)}" for user in range(40) for _ in range(rng.integers(12, 30))
    ]
    path.write_text("\n".join(["user,item", *rows]))
    return path


@pytest.fixture(scope="module")
def log(log_file):
    return read_histories(log_file)


@pytest.fixture(scope="module")
def full(log):
    return train_full(log, SMALL, CPU)


@pytest.fixture
def student(full, log):
    return start_student(full.model, choose_codes(full.config, "paper"), log, SMALL)


@pytest.fixture(scope="module")
def objective(full):
    return Distillation(SoftmaxLoss(full.popularity, 1024), full.model, 0.7, 0.0)


def test_the_config_file_sets_methods(tmp_path):
    (file := tmp_path / "c.toml").write_text("seed = 1\n[methods]\nstructure = 1\nuser_share = 0.5")
    assert Settings.load(file) == Settings(seed=1, methods=Methods(1, user_share=0.5, user_choice="spice"))
    assert Methods.from_table({"user_share": 0.5, "user_choice": "random"}).user_choice == "random"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods = 3", "must be a table"),
        ("[methods]\nseed = 1", "unknown setting: seed"),
        ("[methods]\nstructure = true", "methods.structure must be a number"),
        ("[methods]\npopularity = nan", "methods.popularity must be a number"),
        ("[methods]\nuser_share = 0", "above zero"),
        ("[methods]\nprivate_dropout = 1", "below 1"),
        ("[methods]\ncategory_dropout = 0.1", "only to a click model"),
        ("[methods]\nuser_choice = []", "random or spice"),
        ("codes = [{keys = {}, values = {}}]\n[methods]\nbottleneck = 0.1", "these codes have none"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, full, text, message):
    (file := tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Settings.load(file).layer_codes(full.config)


def test_a_run_with_every_method_resumes_exactly(full, log, tmp_path, monkeypatch):
    methods = Methods(0.5, 0.1, 0.01, "index", 0.1, 0.5, "spice", 0.25, private_clip=0.01)
    settings = replace(SMALL, distill_epochs=2, teacher_weight=0, methods=methods)
    unbroken, save = compress(full, log, settings, CPU), Checkpoint.save
    assert unbroken.training["collective"]["best_epoch"] == 2

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_and_stop)
        compress(full, log, settings, CPU, Checkpoints(tmp_path / "model"))
    assert same_weights(compress(full, log, settings, CPU, Checkpoints(tmp_path / "model")), unbroken)
    unbroken.save(tmp_path / "model")
    assert Bundle.load(tmp_path / "model").training["collective"]["settings"]["methods"]["structure"] == 0.5


def test_sketches_keep_the_geometry_of_each_users_pool_gradient(student, objective, log, monkeypatch):
    monkeypatch.setattr("ckv_offline.tasks.next_item.methods.user_choice._SKETCH", 4096)
    users, rows = np.arange(8), [pool.rows for pool in student.modules() if isinstance(pool, Pool)]
    for pool in student.modules():
        if isinstance(pool, Pool):
            pool.encoder.data.zero_()  # Rows then act through the lookup alone.
    exact = []
    for user in users[:, None]:
        lengths = np.minimum(log.lengths[user] - 1, SMALL.window)
        loss = objective(student, Pieces(log, CPU).at(log.ends[user] - 1 - lengths, lengths))
        exact.append(torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, rows)]))
    exact = torch.stack(exact)
    sketches = torch.cat([pool_gradients(student, objective, log, users, seed) for seed in range(40)], 1)
    assert (sketches.norm(dim=1) / 40**0.5).tolist() == pytest.approx(exact.norm(dim=1).tolist(), rel=0.2)
    ours, theirs = (F.normalize(x, dim=1) @ F.normalize(x, dim=1).T for x in (sketches, exact))
    torch.testing.assert_close(ours, theirs, atol=0.2, rtol=0)


@pytest.mark.parametrize("choice", ["random", "spice"])
def test_the_share_of_users_is_kept_whole(student, objective, log, choice, monkeypatch):
    monkeypatch.setattr("ckv_offline.tasks.next_item.methods.user_choice._BLOCK_USERS", 20)
    chosen = chosen_users(student, objective, log, Methods(user_share=0.2, user_choice=choice), 0)
    assert (chosen.lengths == log.lengths).sum() == 8
    assert (chosen.lengths == 0).sum() == 32


def test_one_outlier_does_not_set_the_clipped_step(student, full, log):
    samples, pool = sample_activations(full.model, log, 1000, 0), student.blocks[1].keys
    pool.rows.data.zero_()
    pool.step.fill_(1.0)
    noise = 4 * torch.randn(1000, 1, generator=torch.Generator().manual_seed(0))
    noise[0] = 100
    samples[1] = replace(samples[1], key=noise * pool.encoder.detach())
    clip_private(student, samples, 0.01)
    assert pool.step.item() == 1 / 8  # The next power of two above 1.2 × 2.6 × 4 / 127.


def test_the_command_holds_every_ablation_once(full, log_file, tmp_path, monkeypatch):
    full.save(tmp_path / "full")
    (tmp_path / "c.toml").write_text("distill_epochs = 1")
    (page := tmp_path / "methods.md").write_text("above\n<!-- methods -->\nold\n<!-- end -->\nbelow")

    def run(*flags):
        paths = [tmp_path / "full", log_file, "--out", tmp_path / "out", "--config", tmp_path / "c.toml"]
        arguments = [*map(str, paths), "--docs", str(tmp_path), "--json", *flags]
        return json.loads(CliRunner().invoke(command, arguments, catch_exceptions=False).stdout)["contests"]

    first = run()
    assert list(first) == [*ABLATIONS, "synthesize", "save-policy", "tag"]
    rows = [row for rows in first.values() for row in rows]
    assert all(row["test"] is None for row in rows)
    for name in ("noise", "structure", "bottleneck", "users", "private-dropout", "hard-events", "sinks"):
        figures = [row["divergence"] for row in first[name]]
        assert all(figure["ours"] != figure["control"] for figure in figures), name

    monkeypatch.setattr(Checkpoint, "save", None)
    [again] = run("--only", "Private_Dropout", "--test")["private-dropout"]
    assert again["test"] and again | {"test": None} == first["private-dropout"][0]
    lines = page.read_text().splitlines()
    one_seed = [row for row in rows if "setup" not in row]
    assert (lines[0], len(lines), lines[-1]) == ("above", len(one_seed) + 6, "below")
    with pytest.raises(InputError, match="no ablation called 'nothing'"):
        run("--only", "nothing")
