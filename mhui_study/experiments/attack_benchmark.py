"""One job of the attack benchmark: an `Evaluation` whose fits and stages are cached."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mhui_core.models.inference import fuse_for_inference
from mhui_core.registry import ASSETS_DIRECTORY, ATTACKS
from mhui_core.utils.contexts import use_seed
from mhui_detector import Detector
from mhui_detector.evaluation.adaptive import AdaptiveEvaluation
from mhui_detector.evaluation.adaptive_attacks import SearchEffort
from mhui_detector.evaluation.engine import Evaluation, Variant
from mhui_detector.evaluation.protocol import AttackCondition
from mhui_detector.method import get_image_shape
from mhui_detector.registry import DETECTORS
from mhui_detector.robust_head import BUNDLED_WEIGHTS
from mhui_study.config.attack_parameters import PRIOR_NETWORK_METHOD, AttackParameters
from mhui_study.experiments.context import JobContext, compute_bundled_checksums
from mhui_study.experiments.training import (
    compute_backbone_key,
    compute_heads_key,
    describe_definitions,
    load_or_train_backbone,
    load_or_train_heads,
)
from mhui_study.storage.keys import compute_digest
from mhui_study.storage.records import compute_checksum

ATTACK_CODE = (
    *("mhui_core.attacks", "mhui_core.models", "mhui_core.utils"),
    *("mhui_detector.evaluation", __name__),
)
DETECTOR_CODE = ("mhui_core", "mhui_detector", __name__)

type FitFunction = Callable[[JobContext, nn.Module, str], Detector]


class AttackBenchmark(Evaluation):
    """The classifier of `context`'s job, its adversarial images, and its detectors' scores.

    `fit_detector(context, classifier, method)` returns a fitted `Detector`, and defaults to the
    one in the saved notebook 5. Every stage is a locked cache entry, so several processes can work
    on one job.
    """

    detectors: CachedDetectors

    def __init__(self, context: JobContext, fit_detector: FitFunction | None = None) -> None:
        if not isinstance(parameters := context.parameters, AttackParameters):
            raise ValueError(f"the parameters' kind must be 'attacks', not {parameters.kind!r}")
        context.definitions.update(fit_detector=fit_detector)
        self.context, self.parameters, job = context, parameters, context.job
        classifier, images = load_or_train_backbone(context)[0].backbone, context.data.test
        # The `method` column of the rows that describe the classifier.
        self.network_name = "bundled" if parameters.pretrained else "trained"
        if job.method == PRIOR_NETWORK_METHOD:
            images, self.network_name = images[: parameters.rkl_test_images], job.method
        detectors = CachedDetectors(context, classifier, parameters.get_detector_methods(job))
        super().__init__(
            classifier, detectors, images, parameters.create_protocol(job), seed=job.seed
        )
        self.adaptive = AdaptiveEvaluation(
            self,
            sorted(parameters.adaptive_epsilons),
            parameters.adaptive_images,
            SearchEffort(
                parameters.adaptive_steps, parameters.adaptive_restarts, parameters.adaptive_queries
            ),
            parameters.adaptive_attacks,
        )
        self.adaptive_detectors = [
            name for name in parameters.adaptive_detectors if name in detectors.methods
        ]
        self._classifier_key = compute_backbone_key(context)
        # A job has about a thousand stages, so these digests are computed once for all of them.
        self._get_attack_key = cache(self._compute_attack_key)
        self._get_image_digest = cache(self._compute_image_digest)

    def __repr__(self) -> str:
        return f"{self.context.job}: {len(self.clean):,} images, {', '.join(self.detectors)}"

    def run_stage(
        self,
        stage: str,
        compute: Callable[[], Tensor],
        variant: Variant,
        detector: str | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Return the result of `stage` from the cache, or from `compute()`."""
        description = [
            self._get_attack_key(variant.condition),
            # An attack that runs again, on other hardware, can give other images.
            stage != "adversarial" and self._get_image_digest(variant.condition),
            variant.corruption,
            detector and self.detectors.get_digest(detector),
            sorted(inputs.items()),
        ]
        return self.context.load_or_compute(
            f"{stage}-{compute_digest(description, self.context.study.plugin_files)}",
            partial(super().run_stage, stage, compute, variant),
            self._classifier_key,
        )

    def _get_attacked_model(self, attack: str) -> nn.Module:
        if not ATTACKS[attack].needs_heads:
            return self.fused_classifier
        return fuse_for_inference(load_or_train_heads(self.context)[0], get_image_shape(self.clean))

    def _compute_attack_key(self, condition: AttackCondition | None) -> str:
        """Return a digest of the code, classifier, images and attack behind `condition`."""
        inputs: dict[str, Any] = {"classifier": self._classifier_key, "images": self.clean}
        if condition:
            name, spec = condition.attack, ATTACKS[condition.attack]
            options = self.protocol.attack_options.get(name, {})
            inputs |= {
                "attack": [partial(spec.load(), **options), condition.epsilon, spec.batch_size],
                "heads": spec.needs_heads and compute_heads_key(self.context),
                "surrogates": compute_bundled_checksums(),
            }
        return self.context.compute_key("attack", ATTACK_CODE, **inputs)

    def _compute_image_digest(self, condition: AttackCondition | None) -> str:
        return compute_digest(self.compute_images(Variant(condition)).pixels, {})


class CachedDetectors(Mapping[str, Detector]):
    """The detectors of `classifier` by name, each loaded from the cache or fitted on first use.

    `methods` has the detection method of each name.
    """

    def __init__(
        self, context: JobContext, classifier: nn.Module, methods: Mapping[str, str]
    ) -> None:
        self.context, self.classifier, self.methods = context, classifier, methods
        self._fit_detector = cache(self._run_fit)
        self._get_detector = cache(self._load_or_fit)
        self.get_digest = cache(self._compute_digest)

    def __getitem__(self, name: str) -> Detector:
        return self._get_detector(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.methods)

    def __len__(self) -> int:
        return len(self.methods)

    def _load_or_fit(self, name: str) -> Detector:
        # A custom detector may be impossible to save, or may need arguments to be loaded.
        with self._open_entry(name) as directory, suppress(OSError, ValueError):
            return Detector.load(directory, self.classifier)
        return self._fit_detector(name)

    def _compute_digest(self, name: str) -> str:
        """Return a digest of the inputs and of the fitted state of the detector `name`."""
        with self._open_entry(name) as directory:
            paths = sorted(directory.glob("detector.*"))
            return compute_digest([directory.name, list(map(compute_checksum, paths))], {})

    def _open_entry(self, name: str) -> AbstractContextManager[Path]:
        def save_detector(directory: Path) -> None:
            if type(detector := self._fit_detector(name)) is Detector:
                with suppress(ValueError):
                    detector.save(directory)

        context, method = self.context, self.methods[name]
        bundled_files = [*sorted(ASSETS_DIRECTORY.glob("*-detector/detector.*")), BUNDLED_WEIGHTS]
        key = context.compute_key(
            "detector",
            DETECTOR_CODE,
            classifier=(classifier_key := compute_backbone_key(context)),
            method=[method, DETECTORS[method].load()],
            definitions=describe_definitions(context, "fit_detector"),
            image_counts=[len(context.data.train), len(context.data.calibration)],
            false_alarm_rate=context.parameters.model_dump(include={"false_alarm_rate"}),
            bundled=list(map(compute_checksum, bundled_files)),
        )
        return context.open_cache_entry(key, save_detector, classifier_key)

    def _run_fit(self, name: str) -> Detector:
        fit_detector: FitFunction = self.context.definitions["fit_detector"]
        # Whichever stage triggers the fit must draw the same random numbers afterwards.
        with use_seed(self.context.job.seed):
            return fit_detector(self.context, self.classifier, self.methods[name])
