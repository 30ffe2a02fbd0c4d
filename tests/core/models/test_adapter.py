"""Every entry point accepts the kinds of classifier that users have, or names the obstacle."""

import random
from collections import defaultdict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import mhui_core as mh
from mhui_core.models.inference import fuse_for_inference
from mhui_core.utils.contexts import use_seed

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

EPS = 4 / 255
DATA = mh.Images(
    torch.randint(256, (24, 8, 8, 3), generator=torch.Generator().manual_seed(0)).byte(),
    torch.arange(24) % 3,
)
IMAGES, LABELS = DATA.floats(torch.channels_last), DATA.labels
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


class Classifier(nn.Module):
    """Flattens with `view`. `format_output(logits, features)` gives its return value."""

    def __init__(self, format_output=lambda logits, _: logits, transform=lambda images: images):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout())
        self.fc = nn.Linear(72, 3)
        self.format_output, self.transform = format_output, transform

    def forward(self, images):
        features = self.body(self.transform(images)).view(len(images), -1)
        return self.format_output(self.fc(features), features)


class Stateful(Classifier):
    def __init__(self):
        super().__init__()
        self.register_buffer("call_count", torch.zeros(()))
        self.history = []

    def forward(self, images):
        self.last_logits = super().forward(images) + self.call_count
        self.call_count += 1
        self.history.append(self.last_logits)
        return self.last_logits


class Hooked(Classifier):
    def __init__(self):
        super().__init__()
        self.outputs = outputs = {}
        self.fc.register_forward_hook(lambda _layer, _input, logits: outputs.update(fc=logits))

    def forward(self, images):
        super().forward(images)
        return self.outputs["fc"]


class ModeOverride(Classifier):
    """Merges an offset into its weights for evaluation, and freezes them, as LoRA layers do."""

    def __init__(self):
        super().__init__()
        self.offset = 0.3
        self.fc.bias.data -= 0.3

    def train(self, mode=True):
        super().train(mode)
        self.fc.bias.data += self.offset - 0.3 * mode
        self.fc.requires_grad_(mode)
        self.offset = 0.3 * mode

    def forward(self, images):
        return super().forward(images) + self.offset


class SelfReferencing(Classifier):
    def __init__(self):
        super().__init__()
        self.run = lambda images: Classifier.forward(self, images)

    def forward(self, images):
        return self.run(images)


class Checkpointed(Classifier):
    def forward(self, images):
        return checkpoint(super().forward, images, use_reentrant=False)


def modify(function, model_type=Classifier):
    def build():
        function(model := model_type())
        return model

    return build


def compile_and_run(model):
    model.compile(backend="eager")
    with torch.no_grad():
        model.eval()(IMAGES.contiguous())


def normalize_in_place(images):
    return images.mul_(2).div_(2)


Output = namedtuple("Output", "features logits")
EQUIVALENT_MODELS = {
    "view": Classifier,
    "view of the input": lambda: Classifier(transform=lambda x: x.view(-1).view(x.shape)),
    "in-place input": lambda: Classifier(transform=normalize_in_place),
    "object": lambda: Classifier(lambda logits, x: SimpleNamespace(hidden=x, logits=logits)),
    "named tuple": lambda: Classifier(lambda logits, features: Output(features, logits)),
    "logits first": lambda: Classifier(lambda logits, features: (logits, features)),
    "logits last": lambda: Classifier(lambda logits, features: [None, features, logits]),
    "dictionary": lambda: Classifier(lambda logits, x: {"embedding": x, "classes": logits}),
    "nested mapping": lambda: Classifier(lambda logits, x: {"x": x, "head": {"logits": logits}}),
    "nested tuple": lambda: Classifier(lambda logits, features: (features, [logits])),
    "features named out": lambda: Classifier(lambda logits, x: {"out": x, "cls_logits": logits}),
    "pre-logits": lambda: Classifier(lambda logits, x: {"pre_logits": x, "scores": logits}),
    "auxiliary first": lambda: Classifier(
        lambda logits, _: {"aux": {"logits": -logits}, "y": logits}
    ),
    "squeezed": lambda: Classifier(lambda logits, _: logits.squeeze()),
    "1x1 map": lambda: Classifier(lambda logits, _: logits[..., None, None]),
    "pruned": modify(lambda model: prune.identity(model.body[0], "weight")),
    "weight norm hook": modify(lambda model: nn.utils.weight_norm(model.body[0])),
    "weight norm": modify(lambda model: parametrizations.weight_norm(model.fc)),
    "stateful": Stateful,
    "hooks": Hooked,
    "train override": ModeOverride,
    "closure": SelfReferencing,
    "activation checkpointing": Checkpointed,
    "compiled in place": modify(compile_and_run),
    "compiled": lambda: torch.compile(Classifier(), backend="eager"),
    "data parallel": lambda: nn.DataParallel(Classifier()),
    "double": lambda: Classifier().double(),
    "built in inference mode": torch.inference_mode()(lambda: Classifier()),
}


def describe_state(model):
    return (
        [
            (name, id(value), value.tolist())
            for name, value in model.state_dict(keep_vars=True).items()
        ],
        [(weight.requires_grad, weight.grad, weight.stride()) for weight in model.parameters()],
        [
            {name: len(v) if isinstance(v, list | dict) else id(v) for name, v in vars(m).items()}
            for m in model.modules()
        ],
    )


def run_entry_points(model, taps=("body.2",)):
    multi_head = mh.MultiHead(model, 3, taps, hidden_units=8)
    mh.train_heads(multi_head, DATA, mh.HeadRecipe(epochs=1, reduced_precision=False))
    return {
        "logits": mh.ClassifierAdapter(model)(IMAGES),
        "single image": mh.ClassifierAdapter(model)(IMAGES[:1]),
        "fused logits": fuse_for_inference(model, (3, 8, 8))(IMAGES),
        "fgsm": mh.attacks.fgsm(model, IMAGES, LABELS, eps=EPS),
        "deepfool": mh.attacks.deepfool(model, IMAGES, LABELS, steps=1),
        "sweep": torch.tensor(
            mh.fgsm_sweep(model, IMAGES, LABELS, epsilons=[EPS])["auroc"].tolist()
        ),
        "heads": mh.ClassifierAdapter(multi_head).head_logits(IMAGES),
    }


@pytest.fixture(scope="module")
def expected_results():
    return run_entry_points(Classifier())


@pytest.mark.parametrize("kind", EQUIVALENT_MODELS)
def test_equivalent_models_give_the_same_results_and_stay_unchanged(kind, expected_results):
    model = EQUIVALENT_MODELS[kind]()
    state, images = describe_state(model), IMAGES.clone()
    actual = run_entry_points(model)
    torch.testing.assert_close(actual, expected_results, atol=1e-3, rtol=0, check_dtype=False)
    assert describe_state(model) == state
    assert IMAGES.equal(images)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_autograd_mode_has_no_effect(mode, expected_results):
    with mode():
        torch.testing.assert_close(run_entry_points(Classifier()), expected_results)


@pytest.mark.parametrize(
    "build",
    [
        *(build for kind, build in EQUIVALENT_MODELS.items() if "compiled" not in kind),
        lambda: Classifier().half(),
        lambda: Classifier().bfloat16(),
    ],
    ids=[*(kind for kind in EQUIVALENT_MODELS if "compiled" not in kind), "half", "bfloat16"],
)
def test_every_kind_of_model_trains(build, colours):
    model = build()
    dtypes = [weight.dtype for weight in model.parameters()]
    recipe = mh.Recipe(epochs=4, batch_size=30, learning_rate=0.02, augmentation=False)
    with torch.inference_mode():
        history = mh.train_classifier(model, colours.train, recipe, calibration=colours.test)
    assert history["accuracy"].iloc[-1] > 70
    assert [weight.dtype for weight in model.parameters()] == dtypes


@settings(max_examples=25)
@given(
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
    st.integers(1, 24),
)
def test_logits_and_attacks_work_for_any_dtype_layout_and_batch_size(
    model_dtype, image_dtype, memory_format, count
):
    model = Classifier().to(model_dtype)
    images = IMAGES[:count].to(image_dtype, memory_format=memory_format)
    expected = Classifier().eval()(IMAGES.contiguous())[:count]
    actual = mh.ClassifierAdapter(model)(images)
    torch.testing.assert_close(actual.float(), expected, atol=0.02, rtol=0)

    adversarial = mh.attacks.pgd(model, images, LABELS[:count], eps=EPS, random_start=False)
    perturbation = (adversarial.double() - images.double()).abs()
    assert adversarial.dtype == image_dtype
    assert adversarial.is_contiguous()
    assert perturbation.max() <= EPS + 1e-6
    assert perturbation.mean() > EPS / 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_get_heads_and_sweeps(dtype, expected_results):
    actual = run_entry_points(Classifier().to(dtype))
    torch.testing.assert_close(actual["heads"], expected_results["heads"], atol=0.03, rtol=0)
    torch.testing.assert_close(actual["sweep"], expected_results["sweep"], atol=5, rtol=0)


def test_a_confident_float16_model_has_a_gradient():
    model = Classifier().half()
    model.fc.bias.data[0] = 30
    adversarial = mh.attacks.fgsm(model, IMAGES, 0 * LABELS, eps=EPS)
    assert (adversarial != IMAGES).float().mean() > 0.5


def test_an_exported_model_can_be_attacked():
    model = Classifier().eval()
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    graph = nn.Sequential(model.body, nn.Flatten(), model.fc)
    exported = torch.export.export(graph, (IMAGES.contiguous(),), dynamic_shapes=shapes).module()
    actual, expected = (mh.attacks.fgsm(m, IMAGES, LABELS, eps=EPS) for m in (exported, model))
    torch.testing.assert_close(actual, expected)


def test_a_training_loop_named_train_is_not_called():
    class Trainer(Classifier):
        def train(self, loader):
            raise AssertionError

    expected = Classifier().eval()(IMAGES.contiguous())
    torch.testing.assert_close(mh.ClassifierAdapter(Trainer())(IMAGES), expected)


def test_a_parent_module_cannot_change_the_adapted_model():
    model = Classifier()
    state = describe_state(model)
    parent = nn.Sequential(mh.ClassifierAdapter(model)).eval().requires_grad_(False).double()
    parent(IMAGES.clone().requires_grad_()).sum().backward()
    assert describe_state(model) == state


def test_containers_that_forward_fills_are_restored():
    def record_call(images):
        model.recent.append(1)
        model.activations["body"].append(1)
        model.activations["fc"].append(1)
        return images

    model = Classifier(transform=record_call)
    model.recent, model.activations = deque([0], maxlen=1), defaultdict(list, body=[0])
    mh.attacks.fgsm(model, IMAGES, LABELS, eps=EPS)
    assert (model.recent, model.activations) == (deque([0]), {"body": [0]})


def test_features_as_wide_as_the_logits_are_not_mistaken_for_them():
    model = Classifier(lambda features, _: (features, model.head(features)))
    model.head = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="cannot identify the logits"):
        mh.attacks.fgsm(model, IMAGES, LABELS, eps=EPS)


@pytest.mark.parametrize("wrap", [nn.DataParallel, partial(torch.compile, backend="eager")])
def test_taps_can_have_the_prefix_of_a_wrapper(wrap, expected_results):
    model = wrap(Classifier())
    taps = [name for name, _ in model.named_modules() if name.endswith(".body.2")]
    actual = run_entry_points(model, taps)
    torch.testing.assert_close(actual["heads"], expected_results["heads"], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("attack", "options", "message"),
    [
        ("pgd", {"eps": EPS, "step_size": 2}, "step_size"),
        ("pgd", {"eps": EPS, "step_size": -EPS}, "step_size"),
        ("fgsm", {"eps": []}, "empty"),
    ],
)
def test_an_invalid_step_is_an_error(attack, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(mh.attacks, attack)(Classifier(), IMAGES, LABELS, **options)


def test_a_negative_number_of_hidden_layers_is_an_error():
    with pytest.raises(ValueError, match="hidden_layers"):
        mh.MultiHead(Classifier(), 3, ["body.2"], hidden_layers=-1)


def test_threads_can_share_a_model():
    model = Stateful()
    adapter, state = mh.ClassifierAdapter(model), describe_state(model)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(adapter, [IMAGES] * 40))
    assert all(result.equal(results[0]) for result in results)
    assert describe_state(model) == state


ATTACKS = {
    "fgsm": lambda model: mh.attacks.fgsm(model, IMAGES, LABELS, eps=EPS),
    "pgd": lambda model: mh.attacks.pgd(model, IMAGES, LABELS, eps=EPS),
    "apgd": lambda model: mh.attacks.apgd(model, IMAGES, LABELS, eps=EPS),
    "deepfool": lambda model: mh.attacks.deepfool(model, IMAGES, LABELS),
    "adaptive": lambda model: mh.attacks.adaptive_pgd(model, IMAGES, LABELS, eps=EPS),
    "sweep": lambda model: mh.fgsm_sweep(model, IMAGES, LABELS, epsilons=[EPS]),
}


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize(
    "transform",
    [
        torch.round,
        torch.Tensor.detach,
        lambda images: torch.from_numpy(images.numpy()),
        lambda images: (images > 0.5).float(),
        lambda images: images + (0 * images).sqrt(),
    ],
    ids=["zero", "detached", "numpy", "threshold", "NaN"],
)
def test_an_unusable_gradient_is_an_error(attack, transform):
    with pytest.raises(ValueError, match="gradient"):
        ATTACKS[attack](Classifier(transform=transform))


def test_square_needs_no_gradient():
    model = Classifier(transform=torch.Tensor.detach)
    assert not mh.attacks.square(model, IMAGES, LABELS, eps=0.2, queries=20).equal(IMAGES)


ENTRY_POINTS = ATTACKS | {"heads": run_entry_points}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    "transform",
    [F.dropout, lambda images: images.flip(3) if random.random() < 0.3 else images],
    ids=["dropout", "flip"],
)
def test_a_stochastic_model_is_an_error(entry_point, transform):
    random.seed(0)
    with pytest.raises(ValueError, match="stochastic"):
        ENTRY_POINTS[entry_point](Classifier(transform=transform))


def test_a_stochastic_layer_from_torch_is_an_error():
    model = nn.Sequential(nn.FractionalMaxPool2d(2, 5), nn.Flatten(), nn.Linear(75, 3))
    with pytest.raises(ValueError, match="stochastic"), use_seed(0):
        ATTACKS["fgsm"](model)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_quantized_model_is_an_error(entry_point):
    model = torch.ao.quantization.quantize_dynamic(Classifier().eval())
    with pytest.raises(ValueError, match="quantized"):
        ENTRY_POINTS[entry_point](model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Classifier(transform=lambda x: x - x.mean(0)), "other images"),
        (lambda: Classifier(lambda logits, _: logits.softmax(1)).bfloat16(), "probabilities"),
        (lambda: Classifier(lambda logits, _: logits.argmax(1)), "must return logits"),
        (lambda: Classifier(lambda *_: "cat"), "cannot identify the logits"),
        (lambda: Classifier(lambda _, x: (x[:, :9], x[:, :5])), "cannot identify the logits"),
    ],
)
def test_probe_names_an_invalid_output(build, message):
    with pytest.raises(ValueError, match=message):
        mh.ClassifierAdapter(build()).probe((3, 8, 8))


def test_attacks_disable_tf32_and_restore_it(monkeypatch, request):
    def get_flags():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    flags = set()
    for attack in ATTACKS.values():
        attack(Classifier(transform=lambda images: flags.add(get_flags()) or images))
    assert flags == {(False, False)}
    assert get_flags() == (True, True)
