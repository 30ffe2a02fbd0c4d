"""`Detector`: any detection method with a calibrated threshold, for any trained classifier."""

import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.data.resizing import Resizing
from mhui_core.models.adapter import ClassifierAdapter, Preprocess, unwrap_model
from mhui_core.models.builders import load_pretrained
from mhui_core.models.hub import load_named_model
from mhui_core.models.multihead import MultiHead
from mhui_core.registry import ASSETS_DIRECTORY
from mhui_core.utils.checks import check_positive
from mhui_core.utils.contexts import use_seed
from mhui_core.utils.hardware import get_model_device
from mhui_detector import conformal
from mhui_detector.calibration import compute_calibration_scores
from mhui_detector.evaluation import (
    Evaluation,
    EvaluationProtocol,
    EvaluationSummary,
    summarize_evaluation,
)
from mhui_detector.fingerprint import compute_checksum, compute_fingerprint
from mhui_detector.labels import complete_labels
from mhui_detector.method import (
    DetectionMethod,
    ImageShape,
    create_method,
    examine_in_chunks,
    get_image_shape,
)
from mhui_detector.mhui import MultiHeadMethod
from mhui_detector.registry import DETECTORS
from mhui_detector.sampling import sample_images, split_images
from mhui_detector.serialization import Metadata, read_detector, write_detector
from mhui_detector.sources import FilePath, ImageReader, Loader, list_files
from mhui_detector.state import FittedState, reattach_state, restore_state, serialize_state
from mhui_detector.validation import (
    DEFAULT_MIN_AUROC,
    WeakDetectorError,
    describe_weakness,
    split_validation_images,
)
lazy from mhui_detector.export import DetectorModule, export_method

DEFAULT_EVALUATION_IMAGES = 200
# The other methods are for comparison, so a weak fit of them only warns.
RECOMMENDED_METHODS = ("attack_head", "robust")


@dataclass(frozen=True)
class DetectionResult:
    """The output of `Detector.examine`; every field has a row per image."""

    score: Tensor
    """(batch,): higher means adversarial."""
    p_value: Tensor
    """(batch,): an upper bound on the fraction of clean images that score at least as high."""
    flagged: Tensor
    """(batch,): whether the score exceeds the threshold."""
    logits: Tensor
    """(batch, classes): the classifier's output."""
    head_probabilities: Tensor
    """(batch, heads, classes), shallowest head first and the classifier last."""


class Detector:
    """A detector of adversarial images for `classifier`.

    `classifier` is a module that returns logits, or a name such as "timm/resnet18.a1_in1k" or
    "google/vit-base-patch16-224", which brings its own `preprocess` and `resizing`. `preprocess`
    maps images in [0, 1] to the classifier's input, differentiably. At most `false_alarm_rate` of
    clean images are flagged. `method` is "attack_head", "robust", the paper's "mhui", a baseline,
    or a name given to `register_detector`, and `options` are its constructor's keyword arguments.
    `taps` are the layers that it reads, by their names in `classifier.named_modules()`. `seed`
    fixes every random draw. `resizing` brings images of any size to the classifier's input size.
    `image_size`, a side or (height, width) in pixels, sets that size; without a `resizing`, an
    image's shorter side is scaled to max(height, width), and the image is center-cropped.
    """

    def __init__(
        self,
        classifier: nn.Module | str,
        preprocess: Preprocess | None = None,
        false_alarm_rate: float = 0.05,
        *,
        method: str = "attack_head",
        taps: Sequence[str] | None = None,
        seed: int = 0,
        image_size: int | tuple[int, int] | None = None,
        resizing: Resizing | None = None,
        **options: Any,
    ) -> None:
        conformal.check_false_alarm_rate(false_alarm_rate)
        if method not in DETECTORS:
            raise ValueError(
                f"method must be one of {list(DETECTORS)}, not {method!r}; "
                "for a custom method, first import the module that registers it"
            )
        if isinstance(taps, str):
            raise ValueError(f"taps must be a list of layer names, not {taps!r}")
        if options:
            create_method(method, **options)  # Rejects invalid options before the fit.
        self.model_name = None
        if isinstance(classifier, str):
            if preprocess is not None:
                raise ValueError(f"{classifier} has its own preprocessing; omit preprocess")
            self.model_name, classifier, preprocess, own_resizing = load_named_model(classifier)
            resizing = resizing or own_resizing
        if not isinstance(classifier, nn.Module) or isinstance(classifier, torch.jit.ScriptModule):
            kind = type(classifier).__name__
            raise TypeError(f"classifier must be an nn.Module without TorchScript, not {kind}")
        if image_size is not None:
            size = (image_size, image_size) if isinstance(image_size, int) else image_size
            check_positive(image_size=min(size))
            resizing = (resizing or Resizing(size=max(size), crop_size=size)).scale_to(size)
        self.model, self.preprocess, self.resizing = classifier, preprocess, resizing
        self.false_alarm_rate = false_alarm_rate
        self.method, self.options, self.taps, self.seed = method, options, taps, seed
        self._state: FittedState | None = None
        self._fingerprint: list[object] = []

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.image_shape)) if self._state else ""
        status = f"for {shape} images, threshold {self.threshold:.3g}" if shape else "not fitted"
        return f"Detector({self.method}, {100 * self.false_alarm_rate:g}% false alarms, {status})"

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit(
        self,
        loader: Loader,
        calibration: Loader | None = None,
        *,
        max_images: int | None = None,
        epochs: int | None = None,
        evaluate: bool = True,
        min_auroc: float | None = None,
    ) -> Self:
        """Fit the method on the clean images of `loader`, calibrate it, and measure the result.

        `loader` is a directory, a list of paths, a tensor, a data set or an iterable of batches,
        with or without labels. `calibration` holds images that the classifier was not trained on;
        without it, a part of `loader` is held out. `max_images` is 10,000 by default, or as many
        as fit in 512 MB. `epochs` replaces the method's default.

        With `evaluate`, the fit prints and stores `evaluation`, a measurement on held-out images.
        A mean AUROC below `min_auroc`, in percent, raises `WeakDetectorError` and leaves the
        detector as it was. The default is 85, and only a warning for "mhui", the baselines, custom
        methods and a fit with explicit `epochs`.
        """
        check_positive(**_drop_none(epochs=epochs, max_images=max_images))
        if min_auroc is not None and not (evaluate and 0 <= min_auroc <= 100):
            raise ValueError(f"min_auroc={min_auroc} needs evaluate=True, and must be 0 to 100")
        if min_auroc is None and epochs is None and self.method in RECOMMENDED_METHODS:
            min_auroc = DEFAULT_MIN_AUROC
        fitted = copy(self)
        with use_seed(self.seed), torch.autocast(get_model_device(self.model).type, enabled=False):
            reader = ImageReader(_infer_channel_count(self.model), self.resizing)
            images, held_out = split_images(
                loader, calibration, self.false_alarm_rate, max_images, reader
            )
            image_count = len(images) + len(held_out)
            if evaluate:
                images, validation = split_validation_images(images, held_out)
            fitted._fit_method(images, held_out, epochs, check_memorization=calibration is None)
            if evaluate:
                fitted._validate_fit(validation, min_auroc, image_count)
        self._set_state(fitted._get_state())
        return self

    @torch.inference_mode(False)
    def calibrate(self, images: Loader, *, max_images: int | None = None) -> Self:
        """Set the threshold and p-values from up to `max_images` clean `images`, without refitting.

        `images` is any source that `fit` takes, and is new to the classifier and to the fit.
        """
        # `method.calibrate` changes the copy, so that a failure leaves the detector as it was.
        sample, method = self._sample_images(images, max_images), copy(self.fitted_method)
        conformal.compute_threshold(torch.zeros(len(sample)), self.false_alarm_rate)
        with use_seed(self.seed), torch.autocast(method.device.type, enabled=False):
            scores = compute_calibration_scores(method, sample, check_memorization=False)
        self._set_state(replace(self._get_state(), method=method, calibration_scores=scores))
        return self

    def evaluate(
        self,
        images: Loader,
        *,
        max_images: int | None = DEFAULT_EVALUATION_IMAGES,
        epsilons: Sequence[float] | None = None,
    ) -> EvaluationSummary:
        """Attack and corrupt up to `max_images` clean `images`, and return the table of results.

        `images` is any source that `fit` takes, and is new to the fit. `epsilons` are L∞ budgets
        in pixel units: 1/255 and 4/255 by default, or 4/255 and 8/255 below 96×96 pixels.
        """
        evaluation = self.create_evaluation(images, max_images=max_images, epsilons=epsilons)
        return summarize_evaluation(evaluation)

    @torch.inference_mode(False)
    def create_evaluation(
        self,
        images: Loader,
        *,
        max_images: int | None = DEFAULT_EVALUATION_IMAGES,
        epsilons: Sequence[float] | None = None,
        quick: bool = False,
    ) -> Evaluation:
        """Return the images and scores behind `evaluate`. `quick` selects the protocol of `fit`."""
        protocol = EvaluationProtocol.create_default(
            self.image_shape, epsilons=epsilons, quick=quick
        )
        classifier = self.fitted_method.classifier
        sample = complete_labels(classifier, self._sample_images(images, max_images))
        return Evaluation(classifier, {self.method: self}, sample, protocol, seed=self.seed)

    @property
    def image_shape(self) -> ImageShape:
        """(channels, height, width) of the classifier's input."""
        return self._get_state().metadata.image_shape

    @property
    def threshold(self) -> float:
        """The score above which an image is flagged. It follows `false_alarm_rate`."""
        scores = self._get_state().calibration_scores
        return conformal.compute_threshold(scores, self.false_alarm_rate)

    @property
    def min_p_value(self) -> float:
        """The p-value of a score above those of all calibration images."""
        return 1 / (len(self._get_state().calibration_scores) + 1)

    @property
    def evaluation(self) -> EvaluationSummary | None:
        """The fit's measurement of itself, at the threshold of that time; None without one."""
        return self._get_state().metadata.evaluation

    @property
    def fitted_method(self) -> DetectionMethod:
        """The method, on the classifier's device. Raises ValueError if the weights have changed."""
        if self._compute_fingerprint() != self._fingerprint:
            self._set_state(reattach_state(self._get_state(), self._create_adapter()))
        return self._get_state().method

    def read_images(self, paths: FilePath | Sequence[FilePath]) -> Tensor:
        """Return the classifier's input, (files, channels, height, width) in [0, 1], for `paths`.

        A directory stands for its image files, in name order. Only first frames are read.
        """
        if not (files := list_files(paths)):
            raise ValueError("paths must be a path or a non-empty list of paths")
        images = [self._reader.read_file(path) for path in files]
        for image in images:
            self._check_shape(tuple(image.shape))
        return torch.stack(images)

    def score(self, images: Tensor) -> Tensor:
        """Return the scores of `images`, (batch,); higher means adversarial. Differentiable."""
        return self._examine(images)[0]

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        """Return whether each of `images` is flagged as adversarial, (batch,)."""
        return self.score(images) > self.threshold

    def examine(self, images: Tensor) -> DetectionResult:
        """Return the scores, p-values, flags and logits of `images`.

        `images` has shape (batch, channels, height, width), in [0, 1]. At the classifier's input
        size they are scored as they are, and otherwise after `resizing`.
        """
        scores, logits = self._examine(images)
        p_values = conformal.compute_p_values(self._get_state().calibration_scores, scores)
        is_flagged = scores > self.threshold
        return DetectionResult(scores, p_values, is_flagged, logits[:, -1], logits.softmax(-1))

    def to_module(self) -> DetectorModule:
        """Return a standalone module from images to (logits, score, flag), for export.

        It takes any batch size at `image_shape`, on the classifier's current device, and keeps the
        current `threshold`.
        """
        return export_method(self.fitted_method, self.threshold)

    def save(self, directory: str | Path) -> None:
        """Write the detector to `directory`, with the classifier's checksum and `model_name`."""
        conformal.check_false_alarm_rate(self.false_alarm_rate)
        state = self._get_state()
        metadata = state.metadata.model_copy(
            update={"false_alarm_rate": float(self.false_alarm_rate), "resizing": self.resizing}
        )
        write_detector(Path(directory).expanduser(), metadata, serialize_state(state))

    @classmethod
    @torch.inference_mode(False)
    def load(
        cls,
        directory: str | Path,
        classifier: nn.Module | str | None = None,
        preprocess: Preprocess | None = None,
    ) -> Self:
        """Read the detector in `directory`, with the `classifier` and `preprocess` of its fit.

        Without `classifier`, the recorded `model_name` is loaded, which runs no code of its own.
        """
        metadata, tensors = read_detector(Path(directory).expanduser())
        if classifier is None and (classifier := metadata.model_name) is None:
            raise ValueError(
                f"the detector in {directory} records no model name, so it needs --model "
                "MODULE:FACTORY, or in Python its classifier"
            )
        detector = cls(classifier, preprocess, metadata.false_alarm_rate, method=metadata.method)
        detector.options, detector.resizing = dict(metadata.options), metadata.resizing
        mismatch = f"the detector in {directory} was fitted to a different classifier"
        detector._set_state(restore_state(metadata, tensors, detector._create_adapter(), mismatch))
        return detector

    @classmethod
    def pretrained(cls, name: str) -> Self:
        """Return the detector of the bundled CIFAR-10 network `googlenet` or `resnet18`."""
        return cls.load(ASSETS_DIRECTORY / f"{name}-detector", load_pretrained(name))

    def _fit_method(
        self, images: Images, held_out: Images, epochs: int | None, *, check_memorization: bool
    ) -> None:
        """Fit a new method on `images`, and calibrate it on `held_out`."""
        image_shape, classifier = get_image_shape(images), self._create_adapter()
        probe_logits = classifier.probe(image_shape)
        method = create_method(self.method, **self.options)
        method.seed, method.epochs = self.seed, epochs or method.epochs
        if self.taps is not None:
            method.taps = list(self.taps)
        elif isinstance(self.model, MultiHead) and isinstance(method, MultiHeadMethod):
            method.taps = list(self.model.taps)
        method.attach(classifier, image_shape)
        images, held_out = (complete_labels(method.classifier, part) for part in (images, held_out))
        method.fit(method.classifier, images)
        scores = compute_calibration_scores(method, held_out, check_memorization=check_memorization)
        metadata = Metadata(
            method=self.method,
            false_alarm_rate=self.false_alarm_rate,
            image_shape=image_shape,
            taps=method.taps or [],
            classifier_checksum=compute_checksum(classifier.classifier),
            options={
                name: value
                for name, value in self.options.items()
                if isinstance(value, int | float | str | None)
            },
            model_name=self.model_name,
        )
        self._set_state(FittedState(metadata, method, scores, probe_logits))

    def _validate_fit(self, images: Images, min_auroc: float | None, image_count: int) -> None:
        """Print and store the evaluation on `images`. Without `min_auroc`, failures only warn."""
        unlabelled = images.floats()  # Any prediction can be attacked, even a wrong one.
        try:
            summary = summarize_evaluation(self.create_evaluation(unlabelled, quick=True))
        except (ValueError, RuntimeError) as error:
            if min_auroc:
                raise
            # The attacks need a gradient, which some methods do not.
            warnings.warn(f"the fit cannot be evaluated: {error}", stacklevel=5)
            return
        print(summary, flush=True)
        limit = DEFAULT_MIN_AUROC if min_auroc is None else min_auroc
        if weakness := describe_weakness(summary, limit, image_count):
            if min_auroc is not None:
                raise WeakDetectorError(weakness, summary)
            warnings.warn(weakness, stacklevel=5)
        state = self._get_state()
        metadata = state.metadata.model_copy(update={"evaluation": summary})
        self._set_state(replace(state, metadata=metadata))

    @property
    def _reader(self) -> ImageReader:
        return ImageReader(self.image_shape[0], self.resizing)

    def _sample_images(self, loader: Loader, max_images: int | None) -> Images:
        check_positive(**_drop_none(max_images=max_images))
        with use_seed(self.seed):
            images = sample_images(loader, max_images, self._reader)
        self._check_shape(get_image_shape(images))
        return images

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape != self.image_shape:
            raise ValueError(f"the detector takes images of shape {self.image_shape}, not {shape}")

    def _examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images = self._reader.resize_batch(images)
        self._check_shape(tuple(images.shape[1:]))
        return examine_in_chunks(self.fitted_method, images)

    def _set_state(self, state: FittedState) -> None:
        self._state, self.taps = state, state.metadata.taps
        self._fingerprint = self._compute_fingerprint()

    def _get_state(self) -> FittedState:
        if self._state is None:
            raise ValueError("the detector is not fitted yet; call fit(loader) first")
        return self._state

    def _get_classifier(self) -> nn.Module:
        model = unwrap_model(self.model)
        return unwrap_model(model.backbone) if isinstance(model, MultiHead) else model

    def _create_adapter(self) -> ClassifierAdapter:
        return ClassifierAdapter(self._get_classifier(), self.preprocess)

    def _compute_fingerprint(self) -> list[object]:
        is_copy = self._get_state().method.classifier.is_copy
        roots = [self._get_classifier(), self.preprocess]
        return compute_fingerprint(roots, include_attributes=is_copy)


def _infer_channel_count(classifier: nn.Module) -> int:
    """Return 1 if the first convolution of `classifier` takes one channel, and otherwise 3."""
    counts = (layer.in_channels for layer in classifier.modules() if isinstance(layer, nn.Conv2d))
    return 1 if next(counts, 3) == 1 else 3


def _drop_none(**values: int | None) -> dict[str, int]:
    return {name: value for name, value in values.items() if value is not None}
