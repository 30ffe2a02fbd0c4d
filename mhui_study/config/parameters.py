"""The schema of a parameter file. The defaults are the paper's settings."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mhui_core.registry import (
    ATTACKS,
    BACKBONES,
    MAX_HIDDEN_UNITS,
    MAX_WIDTH,
    METHODS,
    PRETRAINED,
    SCORES,
    BackboneSpec,
)
from mhui_core.training.recipes import HeadRecipe, Recipe
from mhui_study.config import values
from mhui_study.config.grid import (
    SWEEP_EPSILONS,
    Condition,
    Exclusion,
    Job,
    parse_head_indices,
    select_table_conditions,
)
from mhui_study.config.project import find_project_directory
from mhui_study.config.values import (
    DATASET_NAMES,
    Listed,
    OneOrMore,
    get_dataset_label,
    suggest_choice,
)

DEFAULT_CALIBRATION_IMAGES = 2000
# The bundled networks were not trained on this many calibration images of CIFAR-10 or its sample.
MAX_PRETRAINED_CALIBRATION_IMAGES = 1000
MAX_JOBS = 10_000
# These select how a job runs, not what it computes, so `mhui run --reuse` ignores them.
EXECUTION_KEYS = {"device", "threads", "compile", "cuda_graph"}
# Each mapping, with the list whose items are its keys.
MAPPING_KEYS = {
    "ood_datasets": "datasets",
    "stem_strides": "backbones",
    "head_combinations": "backbones",
}


class Parameters(Recipe):
    """The parameters of the paper's sweep; `docs/parameters.md` describes each key.

    The inherited fields train the backbones. Another experiment is a subclass with its own `kind`,
    class variables, `list_notebooks` and `describe_job`.
    """

    report_notebook: ClassVar[str] = "4_figures"
    code_modules: ClassVar[tuple[str, ...]] = (
        "mhui_core",
        "mhui_study.experiments",
        "mhui_study.analysis.scoring",
        "mhui_study.analysis.ablation",
    )
    """The modules and packages whose source is part of a job's key."""
    notebook_definitions: ClassVar[Mapping[str, str]] = {
        "build_model": "1_training",
        "train_model": "1_training",
        "build_heads": "1_training",
        "train_heads": "1_training",
        "attack": "2_sweep",
        "run_sweep": "2_sweep",
        "scores": "2_sweep",
    }
    """The names that notebooks share, each with the notebook that defines it."""

    kind: str = "sweep"
    name: values.StudyName
    plugins: values.Plugins = ()
    datasets: values.DatasetSources = ("cifar10",)
    backbones: Listed[values.BackboneName] = ("googlenet",)
    methods: Listed[values.MethodName] = ("mhui", "mc_dropout", "dpn", "rkl", "dsui")
    seeds: values.Seeds = (0,)
    exclude: OneOrMore[Exclusion] = ()

    train_images: int | None = Field(None, ge=2)
    calibration_images: values.Automatic[Annotated[int, Field(ge=2)]] = DEFAULT_CALIBRATION_IMAGES
    test_images: int | None = Field(None, ge=2)
    evaluation_split: Literal["test", "calibration"] = "test"
    ood_datasets: dict[values.DatasetLabel, values.OodSource] = Field(
        {"cifar10": "cifar100", "svhn": "cifar10"}
    )
    image_size: values.Automatic[values.ImageSize] = None
    flip: bool | None = None

    pretrained: bool = False
    width: float = Field(1.0, gt=0, le=MAX_WIDTH)
    stem_strides: dict[values.BackboneName, Annotated[int, Field(ge=1, le=32)]] = Field({})
    method_options: dict[values.MethodName, dict[str, Any]] = Field({})

    head_units: int = Field(1024, ge=1, le=MAX_HIDDEN_UNITS)
    head_pool_size: int | None = Field(None, ge=1, le=16)
    head_augmentation: bool = HeadRecipe().augmentation
    head_epochs: PositiveInt = HeadRecipe().epochs
    head_learning_rate: PositiveFloat = HeadRecipe().learning_rate
    head_combinations: dict[values.BackboneName, OneOrMore[str]] = Field({})

    paper_epsilons: Listed[values.Epsilon] = ()
    pixel_epsilons: Listed[values.Epsilon] = ()
    paper_epsilon_scale: PositiveFloat = 2.0
    controls: Listed[values.AttackName] = ("noise", "fgsm_heads")

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    threads: int | None = Field(None, ge=1, le=1024)

    @property
    def jobs(self) -> list[Job]:
        """The grid, without the jobs that `exclude` matches."""
        labels = [get_dataset_label(source) for source in self.datasets]
        grid = map(Job._make, product(labels, self.backbones, self.methods, self.seeds))
        return [job for job in grid if not any(rule.matches(job) for rule in self.exclude)]

    @property
    def recipe(self) -> Recipe:
        """The training hyperparameters of the backbones."""
        return Recipe(**self.model_dump(include=set(Recipe.model_fields)))

    @property
    def head_recipe(self) -> HeadRecipe:
        """The training hyperparameters of the heads."""
        return HeadRecipe(
            epochs=self.head_epochs,
            learning_rate=self.head_learning_rate,
            batch_size=self.batch_size,
            augmentation=self.head_augmentation,
            reduced_precision=self.reduced_precision,
            cuda_graph=self.cuda_graph,
        )

    @property
    def sweep(self) -> list[Condition]:
        """FGSM at every ε, in ascending order."""
        scale = self.paper_epsilon_scale
        pairs = [(eps / scale, eps) for eps in self.paper_epsilons]
        pairs += [(eps, eps * scale) for eps in self.pixel_epsilons]
        return [Condition("fgsm", *pair) for pair in sorted(pairs)]

    @property
    def table_conditions(self) -> list[Condition]:
        """The conditions of `sweep` that the tables show."""
        return select_table_conditions(self.sweep)

    def list_notebooks(self, job: Job) -> list[str]:
        """Return the names of the notebooks that `job` runs, in order."""
        has_heads = job.method in METHODS and METHODS[job.method].has_heads
        return ["1_training", "2_sweep", *["3_ablation"] * has_heads]

    def list_conditions(self, job: Job, attack: str = "fgsm") -> list[Condition]:
        """Return `attack` at every ε, then each control that applies to `job` at the tables' ε."""

        def is_applicable(control: str) -> bool:
            return control not in ATTACKS or (
                (METHODS[job.method].has_heads or not ATTACKS[control].needs_heads)
                and job.dataset in (ATTACKS[control].datasets or [job.dataset])
            )

        return [condition._replace(attack=attack) for condition in self.sweep] + [
            condition._replace(attack=control)
            for control in self.controls
            if control != attack and is_applicable(control)
            for condition in self.table_conditions
        ]

    def list_head_combinations(self, backbone: str, spec: BackboneSpec) -> list[tuple[int, ...]]:
        """Return the head indices of each row of Table 1; `spec` has the taps of `backbone`."""
        texts = self.head_combinations.get(backbone) or spec.combinations
        return list(dict.fromkeys(parse_head_indices(text, spec.num_heads) for text in texts))

    def get_dataset_source(self, label: str) -> str:
        """Return the entry of `datasets` whose label is `label`."""
        return next(source for source in self.datasets if get_dataset_label(source) == label)

    def get_calibration_count(self, train_count: int) -> int:
        """Return how many of `train_count` training images are held out for calibration."""
        limit = MAX_PRETRAINED_CALIBRATION_IMAGES if self.pretrained else DEFAULT_CALIBRATION_IMAGES
        return self.calibration_images or max(2, min(train_count // 5, limit))

    def get_stem_stride(self, backbone: str) -> int:
        """Return the stride of the first convolution of `backbone`."""
        default = PRETRAINED[backbone].stem_stride if self.pretrained else 1
        return self.stem_strides.get(backbone, default)

    def get_method_options(self, method: str) -> dict[str, Any]:
        """Return the keyword arguments of `method`, defaults included."""
        return METHODS[method].options(**self.method_options.get(method, {})).model_dump()

    def get_display_names(self) -> dict[str, dict[str, str]]:
        """Return the display names per table column, so that a report needs no plugin."""
        return {
            "backbone": {name: BACKBONES[name].display_name for name in self.backbones},
            "method": {name: METHODS[name].display_name for name in self.methods},
            "attack": {name: spec.display_name for name, spec in ATTACKS.items()},
            "score": {name: spec.display_name for name, spec in SCORES.items()},
        }

    def trains_backbone(self, job: Job) -> bool:
        """Return False if `job` uses the bundled backbone, which cross-entropy has trained."""
        return not (self.pretrained and METHODS[job.method].uses_cross_entropy_only)

    def describe_job(self, job: Job) -> dict[str, Any]:
        """Return, per stage, the parameters that determine the results of `job`.

        Data and `EXECUTION_KEYS` are not included.
        """
        is_trained = self.trains_backbone(job)
        description: dict[str, Any] = {
            "backbone": {
                "pretrained": self.pretrained,
                "width": self.width,
                "stem_stride": self.get_stem_stride(job.backbone),
                "options": self.get_method_options(job.method),
                "recipe": is_trained and self.recipe.model_dump(exclude=EXECUTION_KEYS),
                "flip": self.flip,
            },
            "sweep": {
                "conditions": self.list_conditions(job),
                "evaluation_split": self.evaluation_split,
                "reduced_precision": self.reduced_precision,
            },
        }
        if METHODS[job.method].has_heads:
            description["heads"] = {
                "units": self.head_units,
                "pool_size": self.head_pool_size,
                "recipe": self.head_recipe.model_dump(exclude=EXECUTION_KEYS),
            }
            description["combinations"] = self.head_combinations.get(job.backbone, ())
        return description

    def find_conflicts(self) -> Iterator[str]:
        """Yield a message for each problem that validation of the single keys cannot find."""
        job_count = prod(map(len, (self.datasets, self.backbones, self.methods, self.seeds)))
        if job_count > MAX_JOBS:
            yield f"datasets, backbones, methods, seeds: {job_count:,} jobs exceed {MAX_JOBS:,}"
            return
        yield from self._check_sources()
        yield from self._check_grid()
        yield from self._check_attacks()
        yield from self._check_head_combinations()
        yield from self._check_method_options()
        yield from self._check_ood_datasets()
        if self.pretrained:
            yield from self._check_pretrained()

    def _check_sources(self) -> Iterator[str]:
        """A bare word that is no directory is most likely a misspelt name."""
        project_directory = find_project_directory()
        for key, sources, names in (
            ("datasets", self.datasets, DATASET_NAMES),
            ("ood_datasets", self.ood_datasets.values(), (*DATASET_NAMES, values.SYNTHETIC)),
        ):
            for word in sorted(set(filter(values.is_bare_word, sources)) - set(names)):
                if not (project_directory / word).exists():
                    yield (
                        f"{key}: {word!r} is neither a known name nor a directory in "
                        f"{project_directory}; {suggest_choice(word, names)}"
                    )

    def _check_grid(self) -> Iterator[str]:
        labels = [get_dataset_label(source) for source in self.datasets]
        if duplicates := [label for label in labels if labels.count(label) > 1]:
            yield f"datasets: two entries have the label {duplicates[0]!r}; rename one"
        # A file's rules may name a data set that -p replaces.
        known_labels = {*labels, *DATASET_NAMES, *(f"{name}-subset" for name in DATASET_NAMES)}
        for rule in self.exclude:
            for label in set(rule.dataset) - known_labels:
                yield f"exclude.dataset: {label!r} is unknown; {suggest_choice(label, labels)}"
        if not self.jobs:
            yield "datasets, backbones, methods, seeds and exclude leave no job to run"

    def _check_attacks(self) -> Iterator[str]:
        if bool(self.paper_epsilons) == bool(self.pixel_epsilons):
            yield "give at least one ε, in either paper_epsilons or pixel_epsilons but not both"
        elif self.sweep[-1].epsilon > 1:
            key = "paper_epsilons" if self.paper_epsilons else "pixel_epsilons"
            yield (
                f"{key}: {max(getattr(self, key)):g} exceeds the range of a pixel; "
                "8 levels are pixel_epsilons 8/255"
            )

    def _check_head_combinations(self) -> Iterator[str]:
        """Automatic taps depend on the data, so `prepare_study` checks those backbones."""
        for backbone in self.head_combinations:
            try:
                if BACKBONES[backbone].taps:
                    self.list_head_combinations(backbone, BACKBONES[backbone])
            except ValueError as error:
                yield f"head_combinations.{backbone}: {error}"

    def _check_method_options(self) -> Iterator[str]:
        for method in dict.fromkeys([*self.methods, *self.method_options]):
            try:
                self.get_method_options(method)
            except ValidationError as error:
                key, reason = error.errors()[0]["loc"][0], error.errors()[0]["msg"]
                if key not in (known_keys := METHODS[method].options.model_fields):
                    reason = f"unknown key; {suggest_choice(key, known_keys)}"
                yield f"method_options.{method}.{key}: {reason}"

    def _check_ood_datasets(self) -> Iterator[str]:
        for label in sorted({job.dataset for job in self.jobs if METHODS[job.method].uses_ood}):
            if label not in self.ood_datasets:
                yield f"ood_datasets: {label} needs an entry: a name, a path or 'synthetic'"
            elif self.ood_datasets[label] == self.get_dataset_source(label):
                yield f"ood_datasets: {label} cannot be out of its own domain"

    def _check_pretrained(self) -> Iterator[str]:
        for backbone in self.backbones:
            if not (spec := PRETRAINED.get(backbone)):
                yield f"pretrained: {backbone} has no bundled weights; set pretrained to false"
            elif (self.width, self.get_stem_stride(backbone)) != (spec.width, spec.stem_stride):
                yield (
                    f"width, stem_strides: the bundled {backbone} has width {spec.width} and "
                    f"stride {spec.stem_stride}; set pretrained to false to train another size"
                )
        if (self.calibration_images or 0) > MAX_PRETRAINED_CALIBRATION_IMAGES:
            yield (
                f"calibration_images: at most {MAX_PRETRAINED_CALIBRATION_IMAGES} with pretrained, "
                "since the bundled networks were trained on the others"
            )

    @field_validator("optimizer", "schedule", "device", "evaluation_split", mode="before")
    @classmethod
    def _match_literal(cls, text: object, info: ValidationInfo) -> str:
        if str(text).lower() == "gpu":  # The nearest choice would be cpu.
            raise ValueError(f"{text!r} is unknown; choose auto, cuda or mps")
        choices = get_args(cls.model_fields[str(info.field_name)].annotation)
        return values.match_choice(text, choices)

    @field_validator("train_images", "test_images", "images_per_epoch", mode="before")
    @classmethod
    def _parse_all(cls, count: object) -> object:
        """`all` means no limit, because in a notebook None keeps the file's value."""
        return None if str(count).lower() == "all" else count

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Set defaults that depend on other keys, and expand one value to a whole mapping."""
        data = dict(data)
        has_default_epsilons = cls.model_fields["pixel_epsilons"].default
        if not has_default_epsilons and not {"paper_epsilons", "pixel_epsilons"} & set(data):
            data["paper_epsilons"] = SWEEP_EPSILONS
        if data.get("pretrained") is True:
            data.setdefault("width", PRETRAINED["googlenet"].width)
            data.setdefault("calibration_images", MAX_PRETRAINED_CALIBRATION_IMAGES)
        for key, list_key in MAPPING_KEYS.items():
            if not isinstance(data.get(key, {}), dict):
                items = data.get(list_key, cls.model_fields[list_key].default)
                items = values.convert_to_list(values.split_dataset_names(items))
                data[key] = dict.fromkeys(map(str, items), data[key])
        return data
