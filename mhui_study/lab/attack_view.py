"""One image under attack: every head's prediction, and each detector's p-value."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import ipywidgets as widgets
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from mhui_core.data.images import Images, quantize_to_8_bits
from mhui_core.models.multihead import MultiHead
from mhui_study.lab.interactive import Blitter, InteractiveFigure, create_screen_figure
from mhui_study.lab.tutorial_support import draw_image
from mhui_study.reporting.plots.style import ACCENT, NEUTRAL

MIN_P_VALUE = 0.001


class _Prediction(NamedTuple):
    image: Tensor
    head_probabilities: Tensor
    p_values: list[float]


def fool_a_network(
    model: MultiHead,
    images: Images,
    classes: Sequence[str],
    attacks: Mapping[str, Callable[..., Tensor]],
    alarms: Mapping[str, Callable[[Tensor], Tensor]],
    *,
    false_alarm_rate: float = 0.05,
    start: int = 0,
) -> InteractiveFigure:
    """Show what `attacks` do to the heads of `model`, beginning with `images[start]`.

    An attack is called as `attack(model, images, labels, eps=...)`. Each of `alarms` maps images
    to p-values, and flags those at or below `false_alarm_rate`. `classes` names the labels.
    """
    view = _AttackView(classes, model.num_heads, list(alarms), false_alarm_rate)

    @lru_cache(maxsize=500)
    def predict_image(index: int, attack: str, levels: int) -> _Prediction:
        batch = images[index : index + 1]
        image = batch.floats()
        if levels:
            image = quantize_to_8_bits(
                attacks[attack](model, image, batch.labels, eps=levels / 255)
            )
        with torch.no_grad():
            p_values = [float(compute_p_values(image)) for compute_p_values in alarms.values()]
            return _Prediction(image[0].detach(), model.head_logits(image)[0].softmax(-1), p_values)

    def render_frame(index: int, attack: str, levels: int) -> bytes:
        clean, adversarial = predict_image(index, "", 0), predict_image(index, attack, levels)
        label = int(images.labels[index])
        view.draw_images(clean.image, adversarial.image)
        view.draw_heads("clean", clean.head_probabilities, label)
        view.draw_heads("adversarial", adversarial.head_probabilities, label)
        view.draw_p_values(clean.p_values, adversarial.p_values)
        return view.blitter.render_frame()

    options = [(f"{i}: {classes[label]}", i) for i, label in enumerate(images.labels.tolist())]
    controls = {
        "index": widgets.Dropdown(
            options=options, value=start, description="Image", layout={"width": "200px"}
        ),
        "attack": widgets.Dropdown(
            options=list(attacks), description="Attack", layout={"width": "200px"}
        ),
        "levels": widgets.IntSlider(4, 0, 32, description="ε (x/255)", layout={"width": "420px"}),
    }
    description = "A clean and an adversarial image, and each head's prediction"
    return InteractiveFigure(description, render_frame, controls)


class _AttackView:
    def __init__(
        self,
        classes: Sequence[str],
        head_count: int,
        detector_names: Sequence[str],
        false_alarm_rate: float,
    ) -> None:
        self.classes, self.detector_names = classes, detector_names
        self.false_alarm_rate = false_alarm_rate
        image_panels = ["clean image", "perturbation", "adversarial image"]
        with create_screen_figure(10, 5.6) as figure:
            top, bottom = figure.subfigures(2, 1, squeeze=False, height_ratios=[1, 1.35]).flat
            self.axes = top.subplot_mosaic(
                [[*image_panels, "p-values"]], width_ratios=[1, 1, 1, 1.9]
            ) | bottom.subplot_mosaic([["clean", "adversarial"]])
            for name in image_panels:
                self.axes[name].set(title=name.capitalize(), aspect=1, xticks=[], yticks=[])
                self.axes[name].set(xlabel=" ", frame_on=False)  # Reserves space for a caption.
            for name in ("clean", "adversarial"):
                axes = self.axes[name]
                axes.set(title=f"Each head's probabilities (%), {name}")
                axes.set(xlim=(0.5, head_count + 0.5), ylim=(len(classes) - 0.5, -0.5))
                axes.set_xticks(
                    range(1, head_count + 1), [*map(str, range(1, head_count)), "final"]
                )
                axes.set_yticks(range(len(classes)), classes)
                axes.set_xlabel("Head, from shallow to deep")
                axes.grid(False)
            axes = self.axes["p-values"]
            axes.axvspan(false_alarm_rate, MIN_P_VALUE / 2, color=ACCENT, alpha=0.15, linewidth=0)
            axes.set(xscale="log", xlim=(1.4, MIN_P_VALUE / 1.4))
            axes.set(ylim=(len(detector_names) - 0.6, -0.7), yticks=[])
            axes.set(title="Detection (○ clean, ● adversarial)", xlabel="p-value")
            ticks = [1, false_alarm_rate, MIN_P_VALUE]
            axes.set_xticks(ticks, ["1", f"{false_alarm_rate:g}", f"≤ {MIN_P_VALUE}"])
            axes.minorticks_off()
            axes.grid(False)
        self.blitter = Blitter(figure)

    def draw_images(self, clean: Tensor, adversarial: Tensor) -> None:
        perturbation = adversarial - clean
        max_norm = float(perturbation.abs().max())
        gain = 0.5 / max_norm if max_norm else 1
        draw_image(self.axes["clean image"], clean)
        draw_image(self.axes["perturbation"], 0.5 + gain * perturbation)
        draw_image(self.axes["adversarial image"], adversarial)
        _draw_caption(self.axes["perturbation"], f"magnified {gain:.0f}×" if max_norm else "none")

    def draw_heads(self, panel: str, probs: Tensor, label: int) -> None:
        axes, (head_count, class_count) = self.axes[panel], probs.shape
        extent = (0.5, head_count + 0.5, class_count - 0.5, -0.5)
        is_label = torch.arange(class_count) == label
        for colormap, mask in (("Oranges", ~is_label), ("Blues", is_label)):
            values = probs.where(mask, torch.nan).T.numpy()
            axes.imshow(
                values,
                colormap,
                vmin=0,
                vmax=1.2,
                extent=extent,
                aspect="auto",
                interpolation="none",
            )
        axes.add_patch(Rectangle((0.5, label - 0.5), head_count, 1, fill=False, color=NEUTRAL))
        for head, (probability, predicted) in enumerate(zip(*probs.max(-1), strict=True), 1):
            color = "white" if probability > 0.65 else "black"
            text = f"{100 * probability:.0f}"
            axes.text(head, int(predicted), text, ha="center", va="center_baseline", color=color)
        final = int(probs[-1].argmax())
        caption = f"{self.classes[final]}, {probs[-1, final]:.0%}"
        _draw_caption(self.axes[f"{panel} image"], caption, NEUTRAL if final == label else ACCENT)

    def draw_p_values(self, clean: Sequence[float], adversarial: Sequence[float]) -> None:
        axes = self.axes["p-values"]
        rows = zip(self.detector_names, clean, adversarial, strict=True)
        for row, (name, *p_values) in enumerate(rows):
            # In float32, 1/20 slightly exceeds 0.05.
            is_flagged = not round(p_values[1], 7) > self.false_alarm_rate
            color = ACCENT if is_flagged else NEUTRAL
            before, after = (max(p_value, MIN_P_VALUE) for p_value in p_values)
            axes.plot([before, after], [row, row], color="grey", linewidth=1)
            axes.plot(before, row, "o", markersize=11, color="grey", markerfacecolor="white")
            axes.plot(after, row, "o", markersize=9, color=color)
            text = f"{name}: {'flagged' if is_flagged else 'not flagged'}"
            axes.text(1.2, row - 0.24, text, color=color, weight="bold", fontsize=11)


def _draw_caption(axes: Axes, text: str, color: str = "black") -> None:
    axes.text(0.5, -0.05, text, ha="center", va="top", color=color, weight="bold", fontsize=11)
