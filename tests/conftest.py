import numpy as np
import pytest
import torch
from hypothesis import settings

import mhui_core as mh
from mhui_core.registry import ATTACKS, BACKBONES, METHODS, SCORES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def sample():
    return mh.load_dataset("cifar10-sample")


@pytest.fixture(scope="session")
def googlenet():
    return mh.load_pretrained("googlenet")


@pytest.fixture(scope="session")
def make_arrays():
    """Noisy 8×8 images whose class shows in their colour."""

    def make(classes=3, train=120, test=30, seed=0):
        random = np.random.default_rng(seed)
        colours = random.integers(40, 216, (classes, 1, 1, 3))
        arrays = {}
        for part, count in {"train": train, "test": test}.items():
            labels = np.arange(count) % classes
            pixels = colours[labels] + random.integers(-40, 40, (count, 8, 8, 3))
            arrays |= {f"x_{part}": pixels.astype(np.uint8), f"y_{part}": labels}
        return arrays

    return make


@pytest.fixture
def colours(make_arrays, tmp_path):
    np.savez(tmp_path / "colours.npz", **make_arrays())
    return mh.load_dataset(tmp_path / "colours.npz")


@pytest.fixture
def restore_registries():
    """Remove the entries that a test registers."""
    snapshots = [(entries, dict(entries)) for entries in (ATTACKS, BACKBONES, METHODS, SCORES)]
    yield
    for entries, snapshot in snapshots:
        entries.clear()
        entries.update(snapshot)
