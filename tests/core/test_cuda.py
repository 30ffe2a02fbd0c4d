"""A GPU must give the CPU's answers, up to rounding. Skipped where there is none."""

import pytest
import torch

import mhui_core as mh
from mhui_core.data.synthetic import generate_synthetic_images
from mhui_core.registry import METHODS

GPU = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def batch(sample):
    return sample.test[:200].floats(), sample.test[:200].labels


def train_method(name, images, recipe, checkpoint=None):
    spec = METHODS[name]
    backbone = mh.build_backbone("resnet18", 3, width=0.125)
    model = spec.load()(backbone, **spec.options().model_dump()).to(GPU)
    ood_images = generate_synthetic_images(images) if spec.uses_ood else None
    history = mh.train_classifier(
        model, images, recipe, calibration=images, out_of_domain=ood_images, checkpoint=checkpoint
    )
    return model, history


@pytest.mark.parametrize("name", METHODS)
def test_every_method_learns_the_same_weights_with_a_graph(name, colours, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    weights = []
    for cuda_graph in (False, True):
        torch.manual_seed(0)
        recipe = mh.Recipe(epochs=20, batch_size=20, learning_rate=3e-3, cuda_graph=cuda_graph)
        model, history = train_method(name, colours.train, recipe)
        assert history["accuracy"].iloc[-1] > 90
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("augmentation", [False, True])
def test_heads_learn_the_same_weights_with_a_graph(augmentation, sample):
    model, weights = mh.load_pretrained("googlenet").to(GPU), []
    for cuda_graph in (False, True):
        recipe = mh.HeadRecipe(
            epochs=2, batch_size=50, augmentation=augmentation, cuda_graph=cuda_graph
        )
        mh.train_heads(model, sample.train[:500], recipe)
        weights.append(model.heads.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_training_resumes_from_a_checkpoint(cuda_graph, colours, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    def train_weights(epochs, checkpoint):
        recipe = mh.Recipe(epochs=epochs, batch_size=20, schedule="constant", cuda_graph=cuda_graph)
        return train_method("mhui", colours.train, recipe, checkpoint)[0].state_dict()

    train_weights(2, tmp_path / "checkpoint")
    torch.testing.assert_close(train_weights(3, tmp_path / "checkpoint"), train_weights(3, None))


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
def test_a_sweep_gives_the_cpus_aurocs(name, batch):
    on_cpu, on_gpu = (
        mh.fgsm_sweep(mh.load_pretrained(name).to(device), *batch, epsilons=[8 / 255, 0.25])
        for device in ("cpu", GPU)
    )
    assert on_gpu["auroc"].tolist() == pytest.approx(on_cpu["auroc"].tolist(), abs=0.5)


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
def test_a_detector_follows_its_classifier_to_the_gpu(name, batch):
    detector, (images, labels) = mh.Detector.pretrained(name), batch
    on_cpu = detector.examine(images)
    detector.model.to(GPU)
    on_gpu = detector.examine(images.to(GPU))
    torch.testing.assert_close(on_gpu.p_value.cpu(), on_cpu.p_value, atol=0.02, rtol=0)
    assert detector.predict(images).tolist() == on_gpu.flagged.tolist()
    adversarial = mh.attacks.pgd(detector.model, images.to(GPU), labels, eps=4 / 255)
    assert detector.predict(adversarial).float().mean() > 0.9


@pytest.mark.parametrize("method", ["attack_head", "mhui"])
@pytest.mark.parametrize(("fitted_on", "loaded_on"), [(GPU, "cpu"), ("cpu", GPU)])
def test_a_saved_detector_opens_on_the_other_device(
    method, fitted_on, loaded_on, sample, batch, tmp_path
):
    classifier, clean = mh.load_pretrained("googlenet").backbone, sample.test[200:500]
    fitted = mh.Detector(classifier.to(fitted_on), method=method)
    fitted.fit([(clean.floats(), clean.labels)], epochs=1).save(tmp_path / "detector")
    before = fitted.examine(batch[0].to(fitted_on)).p_value.cpu()
    loaded = mh.Detector.load(tmp_path / "detector", classifier.to(loaded_on))
    after = loaded.examine(batch[0].to(loaded_on)).p_value.cpu()
    torch.testing.assert_close(after, before, atol=0.05, rtol=0)
