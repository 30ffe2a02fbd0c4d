"""Turn a sweep's logits into tables of AUROCs, per-image scores and accuracies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.metrics import (
    compute_block_means,
    compute_delong_placements,
    compute_detection_table,
)
from mhui_core.models.inference import create_predictor
from mhui_core.registry import SCORES
from mhui_core.scores import SOFTMAX_SCORES, Score
from mhui_core.utils.hardware import get_model_device
from mhui_study.config.grid import Condition, format_head_indices
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.sweep import SweepLogits, load_or_run_calibration_sweep

SAMPLE_IMAGE_COUNT = 100
# Enough to estimate a standard error to within a tenth, and few enough to commit.
BLOCK_COUNT = 50


@dataclass(frozen=True)
class ScoreSpec:
    """The `scores` of the outputs `heads`, indexed from 1, reported under the name `method`."""

    method: str
    heads: Sequence[int]
    scores: Mapping[str, Score] = field(repr=False)
    main: bool = True
    """Whether it represents its method in comparisons."""

    def compute_scores(self, logits: Tensor) -> dict[str, Tensor]:
        """Return each score, (images,), of `logits` with shape (images, heads, classes)."""
        probs = logits.double().softmax(-1)[:, [head - 1 for head in self.heads]]
        return {name: score(probs) for name, score in self.scores.items()}


def list_score_specs(
    context: JobContext, outputs: SweepLogits, scores: Mapping[str, Score] | None = None
) -> list[ScoreSpec]:
    """Return how the job's `outputs` are scored.

    A method with heads gets `scores` (by default the saved notebook 2's) and the registered
    scores, beside its backbone's softmax. Any other method gets the softmax of each output, and
    the best output on calibration images is the main one.
    """
    context.definitions.update(scores=scores)
    method = context.job.method
    if context.method.has_heads:
        return [
            ScoreSpec(method, outputs.heads, context.definitions["scores"] | SCORES.load_all()),
            ScoreSpec("softmax", outputs.heads[-1:], SOFTMAX_SCORES),
        ]
    specs = [ScoreSpec(method, (head,), SOFTMAX_SCORES) for head in outputs.heads]
    if len(specs) == 1:
        return specs
    calibration = load_or_run_calibration_sweep(context)
    best = max(specs, key=lambda spec: compute_auroc_table(calibration, [spec])["auroc"].mean())
    return [replace(spec, main=spec is best) for spec in specs]


def list_compared_specs(specs: Sequence[ScoreSpec]) -> list[ScoreSpec]:
    """Return the main entries of `specs`, and for those with several heads the heads' mean."""
    main = [spec for spec in specs if spec.main]
    return main + [ScoreSpec("mean", spec.heads, SOFTMAX_SCORES) for spec in main if spec.heads[1:]]


def compute_auroc_table(
    outputs: SweepLogits, specs: Sequence[ScoreSpec], conditions: Iterable[Condition] | None = None
) -> pd.DataFrame:
    """Return a row per condition, spec and score; `conditions` defaults to all in `outputs`."""
    clean, tables = outputs.clean, []
    for condition in conditions or outputs.conditions:
        adversarial = outputs[condition]
        for spec in specs:
            table = compute_detection_table(
                clean, adversarial, outputs.labels, spec.scores, spec.heads
            )
            keys = {"method": spec.method, **condition._asdict()}
            keys["heads"] = format_head_indices(spec.heads)
            table = pd.DataFrame(keys, index=table.index).join(table.round(4))
            tables.append(table.assign(main=spec.main))
    return pd.concat(tables, ignore_index=True)


def compute_auroc_blocks(
    outputs: SweepLogits, specs: Sequence[ScoreSpec], conditions: Iterable[Condition] | None = None
) -> pd.DataFrame:
    """Return the rows of `compute_auroc_table` as block means, which give paired intervals."""

    def stack_scores(logits: Tensor) -> Tensor:
        return torch.stack([row for spec in specs for row in spec.compute_scores(logits).values()])

    keys = pd.DataFrame(
        {"method": spec.method, "heads": format_head_indices(spec.heads), "score": score}
        for spec in specs
        for score in spec.scores
    )
    clean_scores, tables = stack_scores(outputs.clean), []
    for condition in conditions or outputs.conditions:
        placements = compute_delong_placements(clean_scores, stack_scores(outputs[condition]))
        tables.append(keys.assign(**condition._asdict()).join(_tabulate_blocks(placements)))
    return pd.concat(tables, ignore_index=True)


def compute_image_sample(outputs: SweepLogits, specs: Sequence[ScoreSpec]) -> pd.DataFrame:
    """Return the main `specs`' scores of the first images, clean (ε = 0) and at the tables' ε."""
    labels, tables = outputs.labels[:SAMPLE_IMAGE_COUNT], []
    adversarial = [(item.epsilon, outputs[item]) for item in outputs.table_conditions]
    for epsilon, all_logits in [(0.0, outputs.clean), *adversarial]:
        logits = all_logits[:SAMPLE_IMAGE_COUNT]
        for spec in (spec for spec in specs if spec.main):
            columns = {"method": spec.method, "epsilon": epsilon, "image": range(len(labels))}
            columns |= {"label": labels, "predicted": logits[:, -1].argmax(-1)}
            columns |= {name: row.float() for name, row in spec.compute_scores(logits).items()}
            tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def compute_accuracy_tables(model: nn.Module, images: Images) -> dict[str, pd.DataFrame]:
    """Return `accuracy` and `accuracy_blocks` in percent: a row per head, the classifier last."""
    predict = create_predictor(model, reduced_precision=False)
    batches = images.iterate_batches(100, get_model_device(model))
    is_correct = torch.cat(
        [predict(batch).argmax(-1) == labels.cpu()[:, None] for batch, labels in batches]
    )
    accuracy = pd.Series(100 * is_correct.double().mean(0).numpy()).round(4)
    heads = pd.DataFrame({"head": accuracy.index + 1})
    return {
        "accuracy": heads.assign(accuracy=accuracy, images=len(images)),
        "accuracy_blocks": heads.join(_tabulate_blocks(100 * is_correct.T.double())),
    }


def _tabulate_blocks(values: Tensor) -> pd.DataFrame:
    table = pd.DataFrame(compute_block_means(values, BLOCK_COUNT).numpy()).round(2)
    return table.rename(columns=lambda index: f"block_{index + 1}")
