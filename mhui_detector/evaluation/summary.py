"""One detector's evaluation as a short table that can be printed and stored as JSON."""

import pandas as pd
from pydantic import BaseModel

from mhui_detector.evaluation.corruptions import LOSSLESS, label_corruption
from mhui_detector.evaluation.engine import Evaluation
from mhui_detector.evaluation.protocol import AttackCondition
from mhui_detector.evaluation.tables import tabulate_detection, tabulate_false_alarms

# With fewer positives, the standard error of a detection rate can exceed 15 points.
MIN_SUCCESS_COUNT = 10


class AttackResult(BaseModel, frozen=True):
    """The detection of one attack after one post-processing. Rates are in percent."""

    attack: str
    epsilon: float | None
    postprocessing: str
    success_count: int
    """The number of correctly classified images that are misclassified after post-processing."""
    auroc: float | None
    """Those against all clean images after the same post-processing; None if there are none."""
    detection_rate: float | None
    """The percentage of those that are flagged; None if there are none."""

    @property
    def is_reliable(self) -> bool:
        """Whether at least `MIN_SUCCESS_COUNT` attacks succeeded."""
        return self.success_count >= MIN_SUCCESS_COUNT


class EvaluationSummary(BaseModel, frozen=True):
    """AUROC and detection rate per attack, and false alarms per corruption. `print` shows both."""

    image_count: int
    attacks: list[AttackResult]
    false_alarms: dict[str, float]
    """The percentage of clean images that are flagged, by corruption; "clean" is none."""

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        rates = [
            f"{label_corruption(name)} {rate:.1f}%" for name, rate in self.false_alarms.items()
        ]
        rate_lines = [", ".join(rates[start : start + 5]) for start in range(0, len(rates), 5)]
        lines = [self.format_attacks().to_string(), f"False alarms on {self.image_count:,} images:"]
        return "\n".join([*lines, *(f"  {line}" for line in rate_lines), *self.warnings])

    @property
    def warnings(self) -> list[str]:
        """A sentence if too few attacks succeeded for some row to be reliable."""
        if all(result.is_reliable for result in self.attacks):
            return []
        return [
            f"* Fewer than {MIN_SUCCESS_COUNT} attacks succeeded, so these values are unreliable; "
            "evaluate on more images or with a larger ε."
        ]

    def get_mean_auroc(self, postprocessing: str = LOSSLESS) -> float | None:
        """Return the attacks' mean AUROC after `postprocessing`, weighted by `success_count`.

        The result is None if fewer than `MIN_SUCCESS_COUNT` attacks succeeded in total.
        """
        results = [result for result in self.attacks if result.postprocessing == postprocessing]
        if (count := sum(result.success_count for result in results)) < MIN_SUCCESS_COUNT:
            return None
        return sum((result.auroc or 0) * result.success_count for result in results) / count

    def to_frame(self) -> pd.DataFrame:
        """Return `attacks` with a row per entry and a column per field."""
        return pd.DataFrame([result.model_dump() for result in self.attacks])

    def format_attacks(self) -> pd.DataFrame:
        """Return `attacks` as text, indexed by attack and post-processing."""
        rows = {
            (
                str(AttackCondition(result.attack, result.epsilon)),
                label_corruption(result.postprocessing),
            ): {
                "Successful": f"{result.success_count}{' *' * (not result.is_reliable)}",
                "AUROC": "–" if result.auroc is None else f"{result.auroc:.1f}",
                "Detected": "–"
                if result.detection_rate is None
                else f"{result.detection_rate:.1f}%",
            }
            for result in self.attacks
        }
        return pd.DataFrame.from_dict(rows, orient="index")


def summarize_evaluation(evaluation: Evaluation, name: str | None = None) -> EvaluationSummary:
    """Return the results of the detector `name` in `evaluation`, by default of its first one."""
    name = next(iter(evaluation.detectors)) if name is None else name
    if name not in evaluation.detectors:
        raise ValueError(f"name must be one of {list(evaluation.detectors)}, not {name!r}")
    detection, false_alarms = (
        table[table["method"] == name]
        for table in (tabulate_detection(evaluation), tabulate_false_alarms(evaluation))
    )
    fields = {
        "fooled": "success_count",
        "auroc_fooled": "auroc",
        "flagged_fooled": "detection_rate",
    }
    detection = detection.drop(columns="auroc").rename(columns=fields)
    return EvaluationSummary(
        image_count=len(evaluation.clean),
        attacks=detection.astype(object).where(detection.notna(), None).to_dict("records"),
        false_alarms=false_alarms.set_index("change")["false_alarms"].to_dict(),
    )
