import subprocess
import sys

import pytest
import torch

import mhui_core as mh
from mhui_core.registry import ASSETS_DIRECTORY, PRETRAINED


@pytest.mark.parametrize("name", PRETRAINED)
def test_bundled_networks_classify_and_deeper_heads_do_better(name, sample):
    model = mh.load_pretrained(name)
    with torch.no_grad():
        is_correct = torch.cat(
            [
                model.head_logits(x).argmax(-1) == y[:, None]
                for x, y in sample.test.iterate_batches(100, "cpu")
            ]
        )
    accuracy = is_correct.float().mean(0)
    assert accuracy[-1] >= 0.9
    assert 0.6 < accuracy[0] < accuracy[3] < accuracy[-1]


def test_the_bundle_is_at_most_50_mb():
    assert sum(path.stat().st_size for path in ASSETS_DIRECTORY.rglob("*")) <= 50e6


def test_an_unknown_name_lists_the_bundled_networks():
    with pytest.raises(ValueError, match="resnet18"):
        mh.load_pretrained("vgg")


def test_the_library_needs_no_notebook_or_plotting_package():
    code = "import sys; from mhui_core import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"mhui_study", "papermill", "matplotlib", "ipykernel"} & set(loaded)
