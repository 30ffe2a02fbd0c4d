"""Read and score frames one batch at a time, so that memory does not grow with their number."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mhui_core.data.image_files import UnreadableImageError, read_frames
from mhui_detector import Detector
from mhui_study.cli.detect.output import FileResult
from mhui_study.cli.detect.views import View, create_views, describe_conversions

BATCH_PIXELS = 128 * 32 * 32
MIN_BATCH_SIZE = 4
VERDICTS_BY_SEVERITY = ("passed", "unsure", "FLAGGED", "error")


class _Input(NamedTuple):
    """One frame as the detector takes it. An unreadable one has no `views`."""

    path: Path
    note: str
    views: Sequence[View] = ()
    has_verdict: bool = False


def score_files(
    paths: Sequence[Path], detector: Detector, classes: Sequence[str], *, convert: bool
) -> Iterator[FileResult]:
    """Yield one result for each of the distinct `paths`: that of its most suspicious frame.

    `classes` names the predictions; if it is empty, they are indices. Conversion can erase a
    perturbation, so a converted frame gets a verdict only with `convert`, or if the detector has
    the classifier's own `resizing`.
    """
    channels, height, width = detector.image_shape
    if channels not in (1, 3):
        raise ValueError(f"the detector takes {channels} channels, and image files give 1 or 3")
    batch_size = max(MIN_BATCH_SIZE, BATCH_PIXELS // (height * width))
    inputs = chain.from_iterable(_read_inputs(path, detector, convert) for path in paths)
    results = chain.from_iterable(
        _score_batch(detector, batch, classes)
        for batch in batched(inputs, batch_size, strict=False)
    )
    for _, frame_results in groupby(results, lambda result: result.path):
        yield _merge_frame_results(list(frame_results))


def _read_inputs(path: Path, detector: Detector, convert: bool) -> Iterator[_Input]:
    shape, resizing = detector.image_shape, detector.resizing
    try:
        for frame in read_frames(path):
            conversions = [] if resizing else describe_conversions(frame.image, shape)
            notes = ["rotated or mirrored by its EXIF tag"] if frame.is_reoriented else []
            views = create_views(frame.image, shape, resizing)
            yield _Input(path, ", ".join(notes + conversions), views, convert or not conversions)
    except UnreadableImageError as error:
        yield _Input(path, error.reason)


@torch.no_grad()
def _score_batch(
    detector: Detector, inputs: Sequence[_Input], classes: Sequence[str]
) -> Iterable[FileResult]:
    results = [FileResult(item.path, note=item.note) for item in inputs]
    if not (pixels := [view.pixels for item in inputs for view in item.views]):
        return results
    try:
        detection = detector.examine(torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2) / 255)
    except ValueError as error:
        if len(inputs) == 1:
            return [results[0]._replace(note=str(error))]
        # One image that makes the model return NaN must not fail the rest of its batch.
        return chain.from_iterable(_score_batch(detector, [item], classes) for item in inputs)
    columns = detection.score, detection.p_value, detection.flagged, detection.logits.argmax(1)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for index, item in enumerate(inputs):
        if not (view_count := len(item.views)):
            continue
        candidates = zip(islice(rows, view_count), item.views, strict=True)
        (score, p_value, flagged, label), view = max(candidates, key=lambda pair: pair[0][0])
        if view_count > 1:
            # Bonferroni's correction, as far as the number of calibration images resolves it.
            limit = max(detector.false_alarm_rate / view_count, detector.min_p_value)
            flagged, p_value = flagged and p_value <= 1.0001 * limit, min(1.0, view_count * p_value)
        results[index] = FileResult(
            item.path,
            score,
            p_value,
            flagged if item.has_verdict else None,
            classes[label] if classes else str(label),
            ", ".join(filter(None, [item.note, view.note])),
        )
    return results


def _merge_frame_results(results: list[FileResult]) -> FileResult:
    """Return the result with the most severe verdict and the highest score, noting its frame."""
    if len(results) == 1:
        return results[0]
    worst = max(results, key=lambda r: (VERDICTS_BY_SEVERITY.index(r.verdict), r.score or 0))
    note = f"frame {results.index(worst) + 1}"
    if worst.verdict != "error":
        note += f" of {len(results)}, {sum(bool(result.flagged) for result in results)} flagged"
    return worst._replace(note=", ".join(filter(None, [note, worst.note])))
