"""The keys that the attack benchmark adds to the schema; `docs/attacks.md` describes each."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from mhui_core.registry import ATTACKS, METHODS
from mhui_detector.evaluation.corruptions import CORRUPTIONS, LOSSLESS
from mhui_detector.evaluation.protocol import (
    ADAPTIVE_ATTACKS,
    ALL_CORRUPTIONS,
    AttackCondition,
    EvaluationProtocol,
    round_to_levels,
)
from mhui_detector.registry import DETECTORS
from mhui_study.config import values
from mhui_study.config.grid import Job
from mhui_study.config.parameters import Parameters
from mhui_study.config.values import Listed, suggest_choice
lazy from mhui_detector.conformal import get_min_calibration_count

# This method trains a network of its own, which only its own score reads.
PRIOR_NETWORK_METHOD, PRIOR_NETWORK_DETECTOR = "rkl_adversarial", "mutual_information"
DEFAULT_POSTPROCESSING = (LOSSLESS, "jpeg_100", "jpeg_95", "jpeg_90", "jpeg_75", "webp", "avif")

Levels = Annotated[values.Epsilon, AfterValidator(round_to_levels)]
DetectorName = Annotated[str, values.create_name_validator(DETECTORS)]
CorruptionName = Annotated[str, values.create_name_validator(CORRUPTIONS)]
AdaptiveAttackName = Annotated[str, values.create_name_validator(ADAPTIVE_ATTACKS)]


class AttackParameters(Parameters):
    """A job attacks one trained classifier, and scores the images with every detector."""

    report_notebook: ClassVar[str] = "6_attack_report"
    code_modules: ClassVar[tuple[str, ...]] = (
        "mhui_core",
        "mhui_detector",
        "mhui_study.experiments",
        "mhui_study.analysis.attack_tables",
        "mhui_study.config.attack_parameters",
    )
    notebook_definitions: ClassVar[Mapping[str, str]] = {
        name: notebook
        for name, notebook in Parameters.notebook_definitions.items()
        if notebook == "1_training"
    } | {"fit_detector": "5_attacks"}

    kind: str = "attacks"
    methods: Listed[values.MethodName] = ("mhui",)
    train_images: int | None = Field(10_000, ge=20)
    test_images: int | None = Field(1000, ge=2)
    pixel_epsilons: Listed[Levels] = (2 / 255, 8 / 255)
    controls: Listed[values.AttackName] = ()

    detectors: Listed[DetectorName] = tuple(
        name for name in DETECTORS if name in DETECTORS.reserved_names - {PRIOR_NETWORK_DETECTOR}
    )
    pretrained_detector: bool = False
    false_alarm_rate: float = Field(0.05, gt=0, lt=1)
    attacks: Listed[values.AttackName] = ("fgsm", "pgd", "apgd", "cw", "deepfool", "square")
    attack_epsilons: dict[values.AttackName, Listed[Levels]] = Field({"square": (8 / 255,)})
    attack_options: dict[values.AttackName, dict[str, Any]] = Field({})
    postprocessing: Listed[CorruptionName] = DEFAULT_POSTPROCESSING
    corruptions: Listed[CorruptionName] = ALL_CORRUPTIONS
    adaptive_detectors: Listed[DetectorName] = ("mhui", "attack_head", "robust")
    adaptive_attacks: dict[DetectorName, Listed[AdaptiveAttackName]] = Field({})
    adaptive_epsilons: Listed[Levels] = (1 / 255, 2 / 255, 4 / 255, 8 / 255, 16 / 255)
    adaptive_images: PositiveInt = 100
    adaptive_steps: PositiveInt = 50
    adaptive_restarts: PositiveInt = 2
    adaptive_queries: PositiveInt = 500
    rkl_test_images: int = Field(100, ge=2)

    def list_notebooks(self, job: Job) -> list[str]:
        return ["5_attacks"]

    def list_attack_conditions(self, job: Job) -> list[AttackCondition]:
        """Return every attack that applies to `job`, at each of its ε in ascending order."""
        return [
            AttackCondition(name, epsilon)
            for name in self.attacks
            if METHODS[job.method].has_heads or not ATTACKS[name].needs_heads
            if job.dataset in (ATTACKS[name].datasets or [job.dataset])
            for epsilon in self._list_epsilons(name)
        ]

    def create_protocol(self, job: Job) -> EvaluationProtocol:
        """Return the attacks, post-processing and corruptions that `job` measures."""
        conditions = self.list_attack_conditions(job)
        return EvaluationProtocol(
            conditions, self.postprocessing, self.corruptions, self.attack_options
        )

    def get_detector_methods(self, job: Job) -> dict[str, str]:
        """Return the detection method of each of `job`'s detectors, by its name in the tables."""
        if job.method == PRIOR_NETWORK_METHOD:
            return {PRIOR_NETWORK_METHOD: PRIOR_NETWORK_DETECTOR}
        return {name: name for name in self.detectors}

    def get_display_names(self) -> dict[str, dict[str, str]]:
        names = super().get_display_names()
        names["method"] |= {name: DETECTORS[name].display_name for name in self.detectors}
        return names

    def describe_job(self, job: Job) -> dict[str, Any]:
        description = super().describe_job(job)
        keys = set(AttackParameters.model_fields) - set(Parameters.model_fields)
        keys |= {"pixel_epsilons", "paper_epsilon_scale", "evaluation_split"}
        training = {key: description[key] for key in ("backbone", "heads") if key in description}
        return training | {"benchmark": self.model_dump(include=keys)}

    def find_conflicts(self) -> Iterator[str]:
        yield from super().find_conflicts()
        for method in set(self.methods) - {"mhui", PRIOR_NETWORK_METHOD}:
            yield f"methods: the benchmark attacks mhui and {PRIOR_NETWORK_METHOD}, not {method}"
        for key in ("paper_epsilons", "controls"):
            if getattr(self, key):
                yield f"{key}: it applies to the sweep only; use pixel_epsilons and attacks"
        for key in ("detectors", "postprocessing"):
            if not getattr(self, key):
                yield f"{key}: give at least one"
        for name, attacks in self.adaptive_attacks.items():
            if set(attacks) <= {"multi_target_pgd"}:
                yield f"adaptive_attacks.{name}: give at least one attack on the whole detector"
        for name in self.attacks:
            if not self._list_epsilons(name):
                yield f"attack_epsilons.{name}: give at least one ε"
        if not all(map(self.list_attack_conditions, self.jobs)):
            yield "attacks: give at least one that applies to every data set and method"
        if self.pretrained_detector and not self.pretrained:
            yield "pretrained_detector: it needs the bundled networks; set it to false"
        min_count = get_min_calibration_count(self.false_alarm_rate)
        if (self.calibration_images or min_count) < min_count:
            yield f"calibration_images: this false_alarm_rate needs at least {min_count}"
        for name, options in self.attack_options.items():
            yield from _check_attack_options(name, options)

    def _list_epsilons(self, attack: str) -> list[float | None]:
        if ATTACKS[attack].minimum_norm and attack not in self.attack_epsilons:
            return [None]
        return [*sorted(self.attack_epsilons.get(attack, self.pixel_epsilons))]

    @model_validator(mode="before")
    @classmethod
    def _upgrade_stored_keys(cls, data: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        return _upgrade_keys(data) if values.is_stored(info) and "knowing_steps" in data else data


def _check_attack_options(attack: str, options: Mapping[str, Any]) -> Iterator[str]:
    """Check `options` against the keyword parameters of `attack` and their defaults' types."""
    parameters = list(inspect.signature(ATTACKS[attack].load()).parameters.values())[3:]
    defaults = {parameter.name: parameter.default for parameter in parameters}
    defaults.pop("eps", None)
    accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for key, value in options.items():
        if key not in defaults and not accepts_any:
            yield f"attack_options.{attack}.{key}: unknown key; {suggest_choice(key, defaults)}"
        elif (expected_type := type(defaults.get(key))) in (bool, int, float):
            try:
                TypeAdapter(expected_type).validate_python(value, strict=True)
            except ValidationError:
                yield f"attack_options.{attack}.{key}: {value!r} is no {expected_type.__name__}"


def _upgrade_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters of a manifest of release 0.1.0 under today's keys."""
    renamed_keys = {
        "dataset": "datasets",
        "seed": "seeds",
        "harmless": "corruptions",
        "knowing_epsilons": "adaptive_epsilons",
        "knowing_images": "adaptive_images",
        "knowing_steps": "adaptive_steps",
        "rkl_epochs": "epochs",
    }
    data = {renamed_keys.get(key, key): value for key, value in stored.items()}
    data["attack_epsilons"] = {"square": data.pop("square_epsilons")}
    options: dict[str, dict[str, Any]] = {}
    for key in list(data):
        attack, _, option = key.partition("_")
        if attack in ("pgd", "apgd", "cw", "deepfool", "square"):
            options.setdefault(attack, {})[option] = data.pop(key)
    rkl_backbones = data.pop("rkl_backbones")
    other_backbones = [name for name in data["backbones"] if name not in rkl_backbones]
    exclusions = [{"backbone": name, "method": PRIOR_NETWORK_METHOD} for name in other_backbones]
    return data | {
        "attack_options": options,
        "postprocessing": [LOSSLESS],
        "adaptive_detectors": ["mhui", "attack_head"],
        "adaptive_attacks": {
            name: ["selective_pgd", "orthogonal_pgd"] for name in ("mhui", "attack_head")
        },
        "methods": ["mhui", PRIOR_NETWORK_METHOD],
        "exclude": exclusions,
        "pretrained": True,
        "pretrained_detector": True,
    }
