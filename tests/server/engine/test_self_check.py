import pytest

from ckv_kernels import reference
from ckv_models import kv_formats
from ckv_models.errors import InputError
from engine_harness import Harness, bundle_of


@pytest.mark.parametrize("code", ["default", "mixed", "full"])
@pytest.mark.parametrize("kind", ["sasrec", "hstu"])
def test_sound_kernels_pass_and_leave_nothing_behind(kind, code):
    engine = Harness(bundle_of(kind, code, window=200)).engine
    engine.warm_up()
    assert (len(engine.cache), engine.kv_cache.allocator.used) == (0, 0)


def test_attention_that_is_slightly_wrong_is_refused(monkeypatch):
    sound = reference.weigh_entries
    monkeypatch.setattr(reference, "weigh_entries", lambda *arguments: sound(*arguments) * 1.05)
    with pytest.raises(InputError, match="refusing to serve"):
        Harness(bundle_of("sasrec", "default"), backend="torch").engine.warm_up()


def test_a_wrong_router_is_refused(monkeypatch):
    sound = kv_formats.CollectiveFormat.encode
    monkeypatch.setattr(
        kv_formats.CollectiveFormat, "encode", lambda self, key, value: sound(self, -key, value)
    )
    with pytest.raises(InputError, match="layer 0's keys"):
        Harness(bundle_of("sasrec", "default"), backend="torch").engine.warm_up()
