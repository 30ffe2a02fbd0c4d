"""Jobs whose AUROC measures no attack detection."""

import pandas as pd
from scipy.special import bdtrc

from mhui_study.analysis.run_tables import JOB_COLUMNS, RunTables
from mhui_study.config.grid import Job

SIGNIFICANCE_LEVEL = 0.01
# The fraction of test images that the attack must turn from correct to incorrect at some ε.
MIN_SUCCESS_RATE = 0.01


def is_at_chance(accuracy: float, image_count: int, class_count: int) -> bool:
    """Return whether `accuracy` (%) on `image_count` images is not significantly above chance."""
    correct_count = round(accuracy * image_count / 100)
    return bool(bdtrc(correct_count - 1, image_count, 1 / class_count) > SIGNIFICANCE_LEVEL)


def find_invalid_jobs(run: RunTables) -> dict[Job, str]:
    """Return the reason for each job whose classifier is at chance or whose attack fails."""
    accuracies = run.clean_accuracy.set_index(JOB_COLUMNS)
    success_counts = run.sweep.groupby(JOB_COLUMNS)["fooled"].max()
    # On imbalanced classes, a constant prediction is more accurate than 1 / class_count.
    class_counts = run["sample"].query("epsilon == 0").groupby(JOB_COLUMNS).nunique()
    constant_jobs = class_counts.query("predicted == 1 and label > 1").index
    reasons = {}
    for job in run.jobs:
        accuracy, image_count = accuracies.loc[job, ["accuracy", "images"]]
        class_count = run.manifest["data"][job.dataset]["classes"]
        if is_at_chance(accuracy, int(image_count), class_count) or job in constant_jobs:
            reasons[job] = (
                f"the classifier is at chance ({accuracy:.1f}% accuracy on {image_count:,.0f} "
                f"{run.split} images in {class_count} classes)"
            )
        elif (count := success_counts[job]) < MIN_SUCCESS_RATE * image_count:
            reasons[job] = (
                f"the attack succeeds on {f'at most {count}' if count else 'none'} of "
                f"{image_count:,.0f} {run.split} images at any ε"
            )
    return reasons


def select_valid_rows(run: RunTables, table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table`, a table of `run`, that come from no invalid job."""
    invalid = list(find_invalid_jobs(run))
    # The softmax baseline scores the classifier of the MH-UI job.
    keys = table[JOB_COLUMNS].replace({"method": {"softmax": "mhui"}})
    return table[~pd.MultiIndex.from_frame(keys).isin(invalid)] if invalid else table
