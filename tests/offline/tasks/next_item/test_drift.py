from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv_models.bundle import Bundle
from ckv_models.drift import DriftReference
from ckv_models.errors import InputError
from ckv_offline.data.synthetic import write_synthetic_log
from ckv_offline.files.event_file import read_histories
from ckv_offline.pipeline import compress_bundle, train_bundle
from ckv_offline.tasks.next_item.drift_reference import with_drift_reference
from ckv_offline.tasks.next_item.ranking import user_vectors
from ckv_server.serving.drift import FEWEST_USERS, MOST_USERS, DriftMonitor, drift_gauges
from ckv_store.events import RESERVED_PREFIX
from offline_logs import BRIEF, CPU, histories_of, random_users
from service_harness import small_bundle

ALERT = 1.5**2
WIDTH = 32
UNIT = DriftReference(torch.zeros(WIDTH), torch.eye(WIDTH))


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def monitor(clock):
    return DriftMonitor(replace(small_bundle(), drift=UNIT), clock)


def show(monitor, users, shift=0.0):
    """Every user's vector is `shift` standard deviations along the first axis."""
    monitor.observe(users, torch.eye(WIDTH)[:1].repeat(len(users), 1) * shift)


def named(count, prefix="u"):
    return [f"{prefix}{number}" for number in range(count)]


@pytest.mark.parametrize("shift", [0.0, 3.0])
def test_the_distance_is_mahalanobis_and_small_samples_do_not_inflate_it(shift):
    generator = torch.Generator().manual_seed(0)
    mixing, mean = torch.randn(8, 8, generator=generator) + 3 * torch.eye(8), torch.arange(8.0)
    reference = DriftReference(mean, mixing.inverse())
    samples = (torch.randn(2000, 4, 8, generator=generator) + shift * torch.eye(8)[0]) @ mixing + mean
    estimate = np.mean([reference.squared_distance(sample) for sample in samples])
    assert estimate == pytest.approx(shift**2, abs=0.2)  # The squared mean of four would be 2 higher.


def test_it_is_quiet_for_new_users_and_short_histories_and_fires_on_a_planted_shift(
    collective, log, tmp_path
):
    trained = with_drift_reference(collective, log)
    write_synthetic_log(tmp_path / "new.csv", users=300, seed=1)
    known = read_histories(tmp_path / "new.csv").known_to(trained.item_index)

    def distance(histories, starts):
        vectors = user_vectors(trained.model, histories, starts, known.ends, known.times[known.ends - 1])
        return trained.drift.squared_distance(vectors)

    assert distance(known, known.starts) < ALERT / 3
    assert distance(known, known.ends - 1) < ALERT / 3
    craze = [number for item, number in trained.item_index.items() if item.startswith(("topic03", "topic04"))]
    shifted = replace(known, items=np.random.default_rng(0).choice(craze, len(known.items)).astype(np.int32))
    assert distance(shifted, known.starts) > ALERT


def test_every_way_to_write_a_bundle_records_a_reference(tmp_path):
    log = histories_of(random_users())
    trained = train_bundle(log, BRIEF, CPU, tmp_path / "model", keep_full=tmp_path / "teacher")
    full = train_bundle(log, replace(BRIEF, kv="full", model="hstu"), CPU, tmp_path / "full")
    compress_bundle(full, log, BRIEF, CPU, tmp_path / "compressed")
    warm = replace(BRIEF, kv="full", model="hstu", seed=1)
    train_bundle(histories_of(random_users(seed=1)), warm, CPU, tmp_path / "warm", parent=full)
    paths = [tmp_path / name for name in ("model", "teacher", "full", "compressed", "warm")]
    means = [Bundle.load(path).drift.mean for path in paths]
    assert torch.equal(means[0], trained.drift.mean)
    assert not torch.equal(means[2], means[4])


def test_a_bundle_without_a_reference_loads_and_reports_none(tmp_path):
    replace(small_bundle(), drift=None).save(tmp_path / "old")
    monitor = DriftMonitor(Bundle.load(tmp_path / "old"))
    show(monitor, named(50), 5)
    assert [family.samples for family in drift_gauges([monitor])] == [[], []]


@pytest.mark.parametrize(
    "broken",
    [replace(UNIT, mean=torch.zeros(3)), replace(UNIT, whitening=torch.full((WIDTH, 2), torch.nan))],
)
def test_a_damaged_reference_is_refused(broken, tmp_path):
    replace(small_bundle(), drift=broken).save(tmp_path / "model")
    with pytest.raises(InputError, match="damaged: the drift reference"):
        Bundle.load(tmp_path / "model")


def test_a_heavy_user_counts_once_and_load_tests_and_anonymous_sessions_not_at_all(monitor, clock):
    show(monitor, named(99))
    for _ in range(50):
        clock.now += 61
        show(monitor, ["heavy", None, *named(5, RESERVED_PREFIX)], 100)
    assert monitor.measure() == (100, 0.0)


def test_few_users_give_no_distance(monitor):
    show(monitor, named(FEWEST_USERS - 1), 3)
    assert monitor.measure() == (FEWEST_USERS - 1, 0.0)
    show(monitor, ["one more"], 3)
    assert monitor.measure() == (FEWEST_USERS, pytest.approx(9))


def test_the_sample_follows_its_users_and_forgets_idle_and_deleted_ones(monitor, clock):
    show(monitor, named(50))
    clock.now += 61
    show(monitor, named(40), 2)
    monitor.forget("u0")
    clock.now += 3560
    assert monitor.measure() == (39, pytest.approx(4))
    show(monitor, ["u0"])
    assert sorted(monitor.user_ids()) == sorted(named(40))


def test_a_full_sample_turns_over_in_minutes_however_heavy_the_load(monitor, clock):
    show(monitor, named(2 * MOST_USERS))
    for step in range(4 * MOST_USERS):
        clock.now += 0.125
        show(monitor, ["heavy", f"later{step}"], 2)
        if step == MOST_USERS - 1:
            assert monitor.measure() == (MOST_USERS, pytest.approx(1, abs=0.02))  # Half of them have moved.
    assert monitor.measure() == (MOST_USERS, pytest.approx(4))


def test_observing_never_reads_a_vector_so_it_cannot_wait_for_a_device(monitor):
    monitor.observe(named(50), torch.empty(50, WIDTH, device="meta"))  # Reading a meta tensor is an error.
    with pytest.raises(NotImplementedError, match="meta"):
        monitor.measure()
