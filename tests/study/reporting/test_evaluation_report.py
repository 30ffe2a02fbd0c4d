import re
from html import escape
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import nn

from mhui_core.data.images import Images
from mhui_detector.evaluation import AttackCondition, Evaluation, EvaluationProtocol
from mhui_study.reporting.evaluation_report import write_evaluation_report

MARKUP = "<img src=x onerror=alert(1)>$a_b$"


def create_evaluation(channel_count, epsilon, bias):
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(64 * channel_count, 3)).eval()
    classifier[1].bias.data[0] = bias
    images = Images(torch.randint(256, (12, 8, 8, channel_count)).byte(), torch.zeros(12).long())
    images = Images(images.pixels, classifier(images.floats()).argmax(1))
    detector = SimpleNamespace(score=lambda images: images.std((1, 2, 3)), threshold=0.3)
    protocol = EvaluationProtocol([AttackCondition("fgsm", epsilon)], corruptions=["median"])
    return Evaluation(classifier, {"contrast": detector}, images, protocol)


@pytest.mark.parametrize(("channel_count", "bias", "succeeds"), [(3, 0, True), (1, 20, False)])
def test_page_is_self_contained_and_keeps_names_as_text(channel_count, bias, succeeds, tmp_path):
    evaluation = create_evaluation(channel_count, 64 / 255, bias)
    path = write_evaluation_report(
        evaluation, tmp_path, subject=f"{MARKUP}\udcff", facts={"Images": f"{MARKUP}\udcff.png"}
    )
    page = path.read_text(encoding="utf-8")
    assert MARKUP not in page and page.count(escape(MARKUP)) == 4
    assert re.findall(r'(?:src|href)="([^#].{8})', page) == ["data:imag"] * 2
    assert ('class="warning"' in page) != succeeds
    assert page.count("<details") == 1
    for auroc in pd.read_csv(tmp_path / "tables" / "detection.csv")["auroc_fooled"]:
        assert (f"<td>{auroc:.1f}</td>" in page) == succeeds
