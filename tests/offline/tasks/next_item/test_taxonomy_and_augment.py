"""`[methods] taxonomy` and `augment` on synthetic data: each finds what is planted, and nothing else."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from ckv_models.bundle import Bundle
from ckv_models.errors import InputError
from ckv_offline.data.histories import Histories
from ckv_offline.pipeline import compress_bundle, train_bundle
from ckv_offline.tasks.next_item.methods.augment import Augmenter
from ckv_offline.tasks.next_item.methods.taxonomy import distances, fit_taxonomy
from ckv_offline.tasks.next_item.new_items import NewItems
from ckv_offline.tasks.next_item.training import train
from ckv_offline.training.methods import Methods
from ckv_offline.training.settings import Settings
from ckv_server.serving.catalogue import Catalogue
from ckv_store.base import open_store
from ckv_store.events import ItemUpdate
from offline_logs import CPU, same_weights

SMALL = Settings(width=8, window=8, epochs=1, distill_epochs=0, kv="full")


def log_of(planted=True, users=120, length=8):
    """If `planted`, four events in five are in the user's own one of four groups of 25 items."""
    rng, ends = np.random.default_rng(0), length * np.arange(1, users + 1)
    own = np.repeat(np.arange(users) % 4, length)
    groups = np.where(rng.random(len(own)) < 0.8 * planted, own, rng.integers(4, size=len(own)))
    items, times = (4 * rng.integers(25, size=len(own)) + groups).astype(np.int32), np.arange(len(own)) // 2
    return Histories([*map(str, ends)], [*map(str, range(100))], items, 10**15 + times, ends - length, ends)


def test_a_distance_from_the_origin_is_twice_the_inverse_tanh():
    assert distances(torch.tensor([[0.0, 0], [0.5, 0], [-0.5, 0]]))[1, [0, 2]].tolist() == pytest.approx(
        [np.log(3), np.log(9)]
    )


@pytest.mark.parametrize("planted", [True, False])
def test_siblings_lie_together_and_so_do_branches_whose_items_are_alike(planted):
    torch.manual_seed(0)
    top, leaves = torch.arange(480) % 12, [f"t{n % 12}/l{n // 12 % 4}" for n in range(480)]
    weights = torch.randn(480, 32) + planted * torch.randn(6, 32)[top // 2]
    taxonomy = fit_taxonomy([[leaf] for leaf in leaves], weights)
    apart, top = distances(torch.stack([taxonomy.place([leaf]) for leaf in leaves[:48]])), top[:48]
    same, paired = top[:, None] == top, top[:, None] // 2 == top // 2
    siblings, alike, rest = (apart[m].mean() for m in (same & ~torch.eye(48).bool(), paired & ~same, ~paired))
    assert siblings < 0.8 * rest
    assert alike < 0.6 * rest if planted else alike > 0.9 * rest


def test_an_unknown_category_falls_back_to_its_ancestor_however_it_is_spelt():
    taxonomy = fit_taxonomy([["a/b"], ["a/c"], ["d/e", "plain"]], torch.eye(3))
    assert taxonomy.place(["a > new > deeper", "plain"]).equal(taxonomy.place(["a"]))
    assert taxonomy.place(["/a > b/"]).equal(taxonomy.place(["a/b"])) and taxonomy.place(["a"]).any()
    assert not any(taxonomy.place(tags).any() for tags in ([], ["plain"], ["/"], ["b/a"]))
    assert fit_taxonomy([["plain"], []], torch.eye(2)) is None


def test_a_server_places_a_new_item_as_evaluation_does(tmp_path):
    catalogue = [ItemUpdate(str(item), (f"g{item % 4}/l{item % 12}",)) for item in range(100)]
    log, settings = replace(log_of(), catalogue=catalogue), replace(SMALL, methods=Methods(taxonomy=True))
    full = train_bundle(log, settings, CPU, tmp_path / "full")
    compress_bundle(full, replace(log, catalogue=()), SMALL, CPU, tmp_path / "model")
    bundle, new = (
        Bundle.load(tmp_path / "model"),
        [ItemUpdate(f"new{n}", (f"g{n}/unseen",)) for n in range(3)],
    )
    assert bundle.content.vocabulary.taxonomy.points.equal(full.content.vocabulary.taxonomy.points)
    with closing(open_store(tmp_path / "store")) as store:
        served = Catalogue(store, bundle)
        for item in new:
            store.update_items([item])
            served.refresh()
    offline = NewItems(bundle, new)._candidates
    assert offline.vectors.equal(served.masks.new.candidates.vectors)
    torch.testing.assert_close(offline.outputs, served.masks.new.candidates.outputs)
    likeness = offline.vectors @ bundle.content.known.vectors.T
    assert [int(bundle.item_ids[best]) % 4 for best in likeness.argmax(1)] == [0, 1, 2]


@pytest.mark.parametrize("catalogue", [(), [ItemUpdate("1", ("plain",))]])
def test_a_taxonomy_without_paths_is_reported(catalogue, tmp_path, caplog):
    settings = replace(SMALL, methods=Methods(taxonomy=True))
    train_bundle(replace(log_of(), catalogue=catalogue), settings, CPU, tmp_path / "model")
    assert "methods.taxonomy does nothing" in caplog.text


@pytest.mark.parametrize("planted", [True, False])
def test_swapped_items_are_of_the_users_group_if_there_are_groups(planted):
    log = log_of(planted, users=1000)
    extra = Augmenter(log, "energy")(np.random.default_rng(0)).items[len(log.items) :]
    swapped, own = extra != log.items, np.repeat(np.arange(1000) % 4, 8)
    assert swapped.mean() == pytest.approx(0.3, abs=0.02)
    inside = (extra % 4 == own)[swapped].mean()
    assert inside > 0.9 if planted else inside == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("kind", ["energy", "crop"])
def test_only_sparse_users_are_copied_and_nothing_held_out_is_read(kind):
    log = log_of(length=30).in_visits()
    log = replace(
        log, ends=log.starts + np.where(np.arange(120) % 2, 10, 28), item_ids=[*log.item_ids, "held"]
    )
    items = np.full_like(log.items, 100)
    items[log.positions()] = log.items[log.positions()]
    both = Augmenter(log := replace(log, items=items), kind)(np.random.default_rng(0))
    assert both.visits and both.user_ids[120:] == log.user_ids[1::2] and not both.item_counts()[100]
    assert (both.items[: len(items)] == items).all()
    assert both.lengths[120:].mean() == pytest.approx(10 if kind == "energy" else 7, abs=0.4)


def test_augmented_training_differs_repeats_and_needs_no_sparse_user():
    log, settings = log_of(users=30), replace(SMALL, methods=Methods(augment=True))
    plain, first, again = (train(log, each, CPU) for each in (SMALL, settings, settings))
    assert same_weights(first, again) and not same_weights(first, plain)
    for kind in ("energy", "crop"):
        assert len(Augmenter(log_of(length=30), kind)(np.random.default_rng(0)).starts) == 120
    with pytest.raises(InputError, match="augment must be true or false"):
        Methods(augment=1)
