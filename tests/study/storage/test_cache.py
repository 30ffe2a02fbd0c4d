from itertools import count

import pytest
import torch

from mhui_study.storage.cache import CHECKPOINT_FILENAME, RECORD_FILENAME, Cache

CORRUPTIONS = {
    "zeroed": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "truncated": lambda data: data[: len(data) // 2],
}


@pytest.fixture
def read_entry():
    """Return an entry's value; every build writes the next integer."""
    numbers = count(100)

    def build(directory):
        (directory / "value").write_text(str(next(numbers)))
        return {}

    def read(cache, key="stage-a", upstream_key=None):
        with cache.open_entry(key, build, upstream_key) as directory:
            return int((directory / "value").read_text())

    return read


@pytest.mark.parametrize("filename", ["value", RECORD_FILENAME])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_entry_is_computed_again(tmp_path, read_entry, filename, corruption):
    cache = Cache(tmp_path)
    assert [read_entry(cache), read_entry(cache)] == [100, 100]
    path = cache.directory / "stage-a" / filename
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert [read_entry(cache), read_entry(cache)] == [101, 101]


def test_an_entry_is_computed_again_if_its_upstream_entry_changed(tmp_path, read_entry):
    cache = Cache(tmp_path)
    assert [read_entry(cache), read_entry(cache, "stage-b", "stage-a")] == [100, 101]
    (cache.directory / "stage-a" / "value").unlink()
    assert [read_entry(cache), read_entry(cache, "stage-b", "stage-a")] == [102, 103]


def test_a_fresh_run_computes_each_entry_once(tmp_path, read_entry):
    fresh = Cache(tmp_path, "second", fresh=True)
    assert [read_entry(cache) for cache in (Cache(tmp_path, "first"), fresh, fresh)] == [
        100,
        101,
        101,
    ]


@pytest.mark.parametrize(
    ("run_id", "fresh", "corruption", "is_resumed"),
    [
        ("second", False, None, True),
        ("second", True, None, False),
        ("first", True, None, True),
        ("second", False, "zeroed", False),
        ("second", False, "truncated", False),
    ],
)
def test_only_a_usable_checkpoint_is_resumed(tmp_path, run_id, fresh, corruption, is_resumed):
    def interrupt(directory):
        torch.save(torch.ones(1000), path := directory / CHECKPOINT_FILENAME)
        path.write_bytes(CORRUPTIONS.get(corruption, bytes)(path.read_bytes()))
        raise KeyboardInterrupt

    def resume(directory):
        return {"resumed": (directory / CHECKPOINT_FILENAME).exists()}

    with pytest.raises(KeyboardInterrupt), Cache(tmp_path, "first").open_entry("a", interrupt):
        pass
    cache = Cache(tmp_path, run_id, fresh=fresh)
    with cache.open_entry("a", resume):
        assert cache.read_record("a")["provenance"] == {"resumed": is_resumed}
    assert not cache.has_checkpoint("a")
