"""The backbones, methods, attacks and scores that a study can name, and how to add to them.

Built-in entries are `module:name` strings, so that parameters validate without importing torch.
"""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, create_model

from mhui_core.training.recipes import Settings

ASSETS_DIRECTORY = Path(__file__).with_name("assets")
SAMPLE_DATASET = "cifar10-sample"
OFFICIAL_FILENAMES = {
    "cifar10": ("cifar-10-python.tar.gz",),
    "cifar100": ("cifar-100-python.tar.gz",),
    "svhn": ("train_32x32.mat", "test_32x32.mat"),
}
# Larger values would exhaust memory: ResNet-18 has 0.7 billion parameters at width 8.
MAX_WIDTH, MAX_HIDDEN_UNITS = 8, 2**14
DEFAULT_POOL_SIZE = 2


@dataclass(frozen=True)
class Spec:
    """A registry entry."""

    display_name: str
    implementation: str | Callable[..., Any]
    """A function or class, or its `module:name`."""

    def load(self) -> Any:
        """Return the function or class, importing its module if necessary."""
        target = self.implementation
        return resolve_name(target) if isinstance(target, str) else target

    @property
    def qualified_name(self) -> str:
        """The implementation's `module:name`."""
        if isinstance(target := self.implementation, str):
            return target
        return f"{target.__module__}:{getattr(target, '__qualname__', type(target).__name__)}"


class Registry[SpecType: Spec](dict[str, SpecType]):
    """The entries of one `kind` by name. No plugin can take a name in `reserved_names`."""

    def __init__(
        self,
        kind: str,
        spec_type: type[SpecType],
        entries: Mapping[str, SpecType] | None = None,
        reserved_names: Collection[str] = (),
    ) -> None:
        super().__init__(entries or {})
        self.kind, self.spec_type = kind, spec_type
        self.reserved_names = {*self, *reserved_names}

    def __missing__(self, name: str) -> SpecType:
        raise KeyError(f"unknown {self.kind} {name!r}; registered names: {', '.join(self)}")

    def register[Target: Callable[..., Any]](
        self, name: str, *, display_name: str | None = None, **fields: Any
    ) -> Callable[[Target], Target]:
        """Return a decorator that registers a function or class as `name`, and returns it.

        `display_name` labels it in tables and figures, and `fields` are the other fields of the
        spec. Registering the same definition again, as a notebook cell does, replaces the entry.
        """
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
            raise ValueError(
                f"a {self.kind} name must consist of letters, digits, '_', '.' and '-', as in "
                f'@register_{self.kind}("my_{self.kind}"), not {name!r}'
            )
        if name in self.reserved_names:
            raise ValueError(f"the {self.kind} name {name!r} is built in; choose another")

        def add_entry(target: Target) -> Target:
            spec = self.spec_type(display_name or name, target, **fields)
            existing = self.get(name, spec).qualified_name
            if existing != spec.qualified_name and not existing.startswith("__main__:"):
                raise ValueError(f"the {self.kind} {name!r} is already registered by {existing}")
            self[name] = spec
            return target

        return add_entry

    def load_all(self) -> dict[str, Any]:
        """Return every entry's function or class by name."""
        return {name: spec.load() for name, spec in self.items()}


@dataclass(frozen=True)
class BackboneSpec(Spec):
    """`implementation(num_classes, ...)` returns an untrained classifier."""

    taps: Mapping[str, int] = field(default_factory=dict)
    """The pool size of each layer that gets a head, shallowest first. Empty: automatic."""
    hidden_layers: int = 1
    combinations: Sequence[str] = ()
    """The rows of Table 1. Heads count from 1, and the last one is the final classifier."""

    def __post_init__(self) -> None:
        if not isinstance(self.taps, Mapping):
            object.__setattr__(self, "taps", dict.fromkeys(self.taps, DEFAULT_POOL_SIZE))
        if not self.combinations and self.taps:
            object.__setattr__(self, "combinations", _list_combinations(len(self.taps)))

    @property
    def num_heads(self) -> int:
        """The number of taps, plus one for the final classifier."""
        return len(self.taps) + 1


def _list_combinations(tap_count: int) -> tuple[str, ...]:
    """Return Table 1's rows: the shallow third, the deep third, all but each of them, and all."""
    third, final = max(1, tap_count // 3), tap_count + 1
    if tap_count == 1:
        return ("1-2",)
    shallow, not_deep = (
        f"1-{last},{final}" if last > 1 else f"1,{final}" for last in (third, tap_count - third)
    )
    return shallow, f"{final - third}-{final}", f"{third + 1}-{final}", not_deep, f"1-{final}"


class BackboneRegistry(Registry[BackboneSpec]):
    """Also resolves `timm/<architecture>` and `torchvision/<architecture>`."""

    def __contains__(self, name: object) -> bool:
        is_external = re.fullmatch(r"(timm|torchvision)/[\w.]+", str(name)) is not None
        return is_external or super().__contains__(name)

    def __missing__(self, name: str) -> BackboneSpec:
        if name not in self:
            return super().__missing__(name)
        library = name.partition("/")[0]
        return BackboneSpec(name, f"mhui_core.models.external:build_{library}_backbone")


_INCEPTION_BLOCKS = ("3a", "3b", "4a", "4b", "4c", "4d", "4e", "5a", "5b")
BACKBONES = BackboneRegistry(
    "backbone",
    BackboneSpec,
    {
        "googlenet": BackboneSpec(
            "GoogLeNet",
            "mhui_core.models.googlenet:build_googlenet",
            taps={f"inception{block}": 2 for block in _INCEPTION_BLOCKS},
        ),
        "resnet18": BackboneSpec(
            "ResNet-18",
            "mhui_core.models.resnet:build_resnet18",
            taps={f"layer{stage}.{block}": 4 for stage in (1, 2, 3) for block in (0, 1)}
            | {"layer4.0": 2},
            hidden_layers=2,
        ),
    },
)


@dataclass(frozen=True)
class PretrainedSpec:
    """The size of a bundled network."""

    width: float
    stem_stride: int
    head_units: int
    classes: int = 10


PRETRAINED = {
    "googlenet": PretrainedSpec(width=0.5, stem_stride=2, head_units=128),
    "resnet18": PretrainedSpec(width=0.5, stem_stride=1, head_units=128),
}


class DropoutOptions(Settings):
    drop_rate: float = Field(0.5, ge=0, lt=1)
    samples: PositiveInt = 100


class DPNOptions(Settings):
    ood_weight: NonNegativeFloat = 1.0
    cross_entropy_weight: NonNegativeFloat = 1.0


class RKLOptions(Settings):
    concentration: PositiveFloat = 100.0
    ood_weight: NonNegativeFloat = 10.0


class AdversarialRKLOptions(Settings):
    concentration: PositiveFloat = 100.0
    adversarial_weight: NonNegativeFloat = 30.0


class AdversarialTrainingOptions(Settings):
    eps: float = Field(4 / 255, gt=0, le=1)
    steps: PositiveInt = 3


class DSUIOptions(Settings):
    neck_units: int = Field(2048, gt=0, le=MAX_HIDDEN_UNITS)
    drop_rate: float = Field(0.7, ge=0, lt=1)
    components: PositiveInt = 1
    negative_weight: NonNegativeFloat = 1.0
    variance_weight: NonNegativeFloat = 1e-4


CROSS_ENTROPY_METHOD = "mhui_core.methods.base:Method"


@dataclass(frozen=True)
class MethodSpec(Spec):
    """`implementation(backbone, **options)` returns a `Method`."""

    options: type[Settings] = Settings
    """The schema of `method_options`. By default, the implementation's parameters."""
    uses_ood: bool = False
    """Whether training needs out-of-distribution images."""
    has_heads: bool = False
    """Whether heads are trained on the trained backbone and scored through a Dirichlet."""

    def __post_init__(self) -> None:
        if self.options is Settings and not isinstance(self.implementation, str):
            object.__setattr__(self, "options", _derive_options(self.implementation))

    @property
    def uses_cross_entropy_only(self) -> bool:
        """Whether its loss is plain cross-entropy, as the bundled backbones' was."""
        return self.implementation == CROSS_ENTROPY_METHOD


def _derive_options(method: Callable[..., Any]) -> type[Settings]:
    """Return a schema of the parameters of `method` after the first, which is the backbone."""
    signature = inspect.signature(method, annotation_format=Format.FORWARDREF)
    fields: dict[str, Any] = {
        parameter.name: (
            Any if parameter.annotation is parameter.empty else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in list(signature.parameters.values())[1:]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
    return create_model("Options", __base__=Settings, __module__=method.__module__, **fields)


METHODS = Registry(
    "method",
    MethodSpec,
    {
        "mhui": MethodSpec("MH-UI", CROSS_ENTROPY_METHOD, has_heads=True),
        "mc_dropout": MethodSpec(
            "MC dropout", "mhui_core.methods.mc_dropout:MCDropout", DropoutOptions
        ),
        "dpn": MethodSpec("DPN", "mhui_core.methods.dpn:DPN", DPNOptions, uses_ood=True),
        "rkl": MethodSpec("RKL", "mhui_core.methods.rkl:RKL", RKLOptions, uses_ood=True),
        "dsui": MethodSpec("DS-UI", "mhui_core.methods.dsui:DSUI", DSUIOptions),
        "rkl_adversarial": MethodSpec(
            "RKL, adversarial", "mhui_core.methods.rkl:AdversarialRKL", AdversarialRKLOptions
        ),
        "adversarial_training": MethodSpec(
            "Adversarial training",
            "mhui_core.methods.adversarial_training:AdversarialTraining",
            AdversarialTrainingOptions,
        ),
    },
)


@dataclass(frozen=True)
class AttackSpec(Spec):
    """`implementation(model, images, labels, *, eps)` returns adversarial images."""

    needs_heads: bool = False
    """Whether `model` must be a `MultiHead`."""
    datasets: tuple[str, ...] = ()
    """The data sets that it applies to; empty for all."""
    minimum_norm: bool = False
    """Whether it seeks the smallest perturbation, and so accepts `eps=None`."""
    batch_size: int = 50
    """The number of images per call in the attack benchmark."""

    def __post_init__(self) -> None:
        if isinstance(self.implementation, str):
            return
        try:
            inspect.signature(self.implementation).bind("model", "images", "labels", eps=0)
        except TypeError as error:
            raise TypeError(
                f"{self.qualified_name} must take (model, images, labels, *, eps): {error}"
            ) from error


ATTACKS = Registry(
    "attack",
    AttackSpec,
    {
        "fgsm": AttackSpec("FGSM", "mhui_core.attacks:fgsm"),
        "noise": AttackSpec("Random noise", "mhui_core.attacks:noise"),
        "fgsm_heads": AttackSpec(
            "FGSM on all heads", "mhui_core.attacks:fgsm_heads", needs_heads=True
        ),
        "pgd": AttackSpec("PGD", "mhui_core.attacks:pgd"),
        "fgsm_transfer": AttackSpec(
            "Transferred FGSM",
            "mhui_core.attacks:fgsm_transfer",
            datasets=("cifar10", SAMPLE_DATASET),
        ),
        "pgd_transfer": AttackSpec(
            "Transferred PGD",
            "mhui_core.attacks:pgd_transfer",
            datasets=("cifar10", SAMPLE_DATASET),
        ),
        "apgd": AttackSpec("APGD", "mhui_core.attacks:apgd"),
        "cw": AttackSpec("CW", "mhui_core.attacks:carlini_wagner", minimum_norm=True),
        # A DeepFool batch runs until its last image is misclassified; Square drops such images.
        "deepfool": AttackSpec(
            "DeepFool", "mhui_core.attacks:deepfool", minimum_norm=True, batch_size=10
        ),
        "square": AttackSpec("Square", "mhui_core.attacks:square", batch_size=250),
        "adaptive_pgd": AttackSpec(
            "Adaptive PGD", "mhui_core.attacks:adaptive_pgd", needs_heads=True
        ),
    },
)

# The paper's two scores depend on the method, and are defined in `mhui_core.scores`.
SCORES = Registry("score", Spec, reserved_names=("max_probability", "entropy"))


def register_backbone[Target: Callable[..., Any]](
    name: str, *, display_name: str | None = None, **fields: Any
) -> Callable[[Target], Target]:
    """Register a function or class `build(num_classes)` that returns an untrained classifier.

    It also receives those of `width`, `stem_stride` and `image_size` that it declares. Optional
    `fields`: `taps` (layer names, or a mapping to pool sizes; automatic by default),
    `hidden_layers` (per head) and `combinations` (rows of Table 1, such as `"1-3,10"`).
    """
    return BACKBONES.register(name, display_name=display_name, **fields)


def register_method[Target: Callable[..., Any]](
    name: str, *, display_name: str | None = None, **fields: Any
) -> Callable[[Target], Target]:
    """Register a subclass of `Method`, or a function `build(backbone)` that returns an instance.

    Its parameters after `backbone` become its `method_options`. Optional `fields`: `uses_ood`
    (training needs out-of-distribution images) and `has_heads` (score it as MH-UI is scored).
    """
    return METHODS.register(name, display_name=display_name, **fields)


def register_attack[Target: Callable[..., Any]](
    name: str, *, display_name: str | None = None, **fields: Any
) -> Callable[[Target], Target]:
    """Register a function `attack(model, images, labels, *, eps)` that returns images in [0, 1].

    `model` is a `ClassifierAdapter`. Optional `fields`: `needs_heads`, `datasets` (those that it
    applies to), `minimum_norm` (it accepts `eps=None`) and `batch_size` (in the benchmark).
    """
    return ATTACKS.register(name, display_name=display_name, **fields)


def register_score[Target: Callable[..., Any]](
    name: str, *, display_name: str | None = None
) -> Callable[[Target], Target]:
    """Register a function from head probabilities, (images, heads, classes), to (images,).

    A higher score means that the image is more likely adversarial.
    """
    return SCORES.register(name, display_name=display_name)
