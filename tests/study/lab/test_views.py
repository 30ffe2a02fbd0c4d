import ipywidgets as widgets
import pytest
import torch

import mhui_core as mh
from mhui_study import lab
from mhui_study.lab.interactive import InteractiveFigure

MARKUP_NAMES = [r"$\nosuch_$", "<b>50%</b>", "_hidden"]


def create_scored(scores, captions=None):
    images = torch.rand(len(scores), 1, 4, 4)
    return lab.Scored(
        images, torch.tensor(scores, dtype=torch.float64), captions or [""] * len(scores)
    )


def test_failed_redraw_replaces_the_image_by_its_error():
    slider = widgets.IntSlider(1)
    figure = InteractiveFigure("", lambda divisor: bytes([6 // divisor]), {"divisor": slider})
    with pytest.raises(ZeroDivisionError):
        slider.value = 0
    assert "ZeroDivisionError" in figure.error_message
    slider.value = 2
    assert (figure.png, figure.error_message) == (bytes([3]), "")


def test_attack_view_follows_its_controls_and_keeps_names_as_text(googlenet, sample, drawn_texts):
    classes = [f"{MARKUP_NAMES[0]} {name}" for name in sample.classes]
    images = sample.test[5:6]
    detectors = {"Changed": lambda x: torch.tensor([1.0 if x.equal(images.floats()) else 0.05])}
    figure = lab.fool_a_network(googlenet, images, classes, {"FGSM": mh.attacks.fgsm}, detectors)
    initial_png, slider = figure.png, figure.controls["levels"]
    adversarial = mh.attacks.fgsm(googlenet, images.floats(), images.labels, eps=slider.value / 255)
    assert any(text.startswith(classes[googlenet(adversarial).argmax()]) for text in drawn_texts)
    assert {"Changed: flagged", "magnified 32×"} <= set(drawn_texts)
    slider.value = 0
    assert drawn_texts[-1] == "Changed: not flagged" and figure.png != initial_png
    slider.value = 4
    assert figure.png == initial_png


@pytest.mark.parametrize(
    ("heads", "has_mode", "formula"),
    [
        ([[0.8, 0.1, 0.1], [0.5, 0.3, 0.2], [0.5, 0.2, 0.3]], True, "(0.71, 0.14, 0.14)"),
        ([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]], False, "(0.33, 0.33, 0.33)"),
        ([[1.0, 0, 0]] * 2, False, "(1.00, 0.00, 0.00)"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_simplex_view_says_whether_a_mode_exists(heads, has_mode, formula, drawn_texts):
    lab.heads_on_a_simplex(lambda *_: torch.tensor(heads))
    (text,) = (text for text in drawn_texts if formula in text)
    assert text.startswith("Mode") == has_mode


def test_threshold_view_lists_errors_nearest_first(drawn_texts):
    clean = create_scored([0, 3, 2], ["low", "far", "near"])
    lab.read_a_detector(clean, {"Attack": create_scored([0.5, 1, 4], MARKUP_NAMES)}, threshold=1)
    assert "33%" in drawn_texts[0] and "67%" in drawn_texts[0]
    assert drawn_texts[1:] == [
        *("False negatives: 2 of 3", MARKUP_NAMES[1], MARKUP_NAMES[0]),
        *("False positives: 2 of 3", "near", "far"),
    ]


def test_threshold_is_compared_in_double_precision(drawn_texts):
    scores = [2.3 + step * 1e-10 for step in range(5)]
    figure = lab.read_a_detector(create_scored(scores), {"Attack": create_scored([0])}, scores[2])
    assert figure.controls["threshold"].value == scores[2]
    assert "False positives: 2 of 5" in drawn_texts


def test_attack_without_images_is_refused_by_name():
    with pytest.raises(ValueError, match="Weak"):
        lab.read_a_detector(create_scored([0]), {"Weak": create_scored([])}, 0)


def test_model_displays_a_row_per_head(googlenet):
    table = googlenet._repr_mimebundle_()["text/html"]
    assert table.count("<tr>") == 1 + googlenet.num_heads and "inception4c" in table


@pytest.mark.parametrize("name", ["evasion_curves", "example_folder", "gallery"])
def test_the_helpers_that_copies_of_tutorial_4_call_keep_their_names(name):
    assert callable(getattr(lab, name))
