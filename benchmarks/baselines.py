"""The same tasks, written as the libraries document them: float32 and the default layout."""

from collections.abc import Iterable
from functools import partial

import foolbox
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

import mhui_core as mh
from benchmarks.timing import Task
from benchmarks.workloads import EPSILONS, HEAD_EPOCHS, HEAD_IMAGE_COUNT, Workload, load_images
from mhui_core.scores import MHUI_SCORES


def prepare_foolbox_sweep(workload: Workload) -> Task:
    model = _use_default_layout(mh.load_pretrained(workload.backbone).to(workload.device))
    data = load_images(workload.sweep_image_count).to(torch.device(workload.device))
    images, foolbox_model = (
        data.floats().contiguous(),
        foolbox.models.pytorch.PyTorchModel(model, (0, 1), workload.device),
    )

    @torch.no_grad()
    def compute_scores(batch: Tensor) -> Tensor:
        probs = model.head_logits(batch).softmax(-1)
        return torch.stack([score(probs) for score in MHUI_SCORES.values()]).cpu()

    def run_sweep(epsilons: list[float]) -> list[float]:
        _, adversarial, _ = foolbox.attacks.FGSM()(
            foolbox_model, images, data.labels, epsilons=epsilons
        )
        clean, targets = compute_scores(images), [0] * len(images) + [1] * len(images)
        return [
            roc_auc_score(targets, s)
            for x in adversarial
            for s in torch.cat([clean, compute_scores(x)], 1)
        ]

    run_sweep([0.1])
    return partial(run_sweep, EPSILONS)


class _AugmentedImages(Dataset[tuple[Tensor, Tensor]]):
    """As `torchvision.datasets.CIFAR10` serves them."""

    transform = transforms.Compose(
        [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )

    def __init__(self, images: mh.Images) -> None:
        self.pixels, self.labels = images.pixels.numpy(), images.labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def prepare_plain_training(workload: Workload) -> Task:
    model = _use_default_layout(workload.build_backbone())
    images = _AugmentedImages(load_images(workload.training_image_count))
    # On a GPU, worker processes augment the images while the device trains.
    is_cuda = workload.device == "cuda"
    loader = DataLoader(
        images,
        workload.batch_size,
        shuffle=True,
        num_workers=4 * is_cuda,
        persistent_workers=is_cuda,
        pin_memory=is_cuda,
        multiprocessing_context="fork" if is_cuda else None,
    )
    optimizer = torch.optim.Adam(model.parameters())
    _train_epoch(model, optimizer, [next(iter(loader))])
    return partial(_train_epoch, model, optimizer, loader)


def prepare_sequential_head_training(workload: Workload) -> Task:
    """Each head's epochs run the frozen backbone, though only as far as that head."""
    model = _use_default_layout(mh.load_pretrained(workload.backbone).to(workload.device))
    model.backbone.requires_grad_(False)
    data = load_images(HEAD_IMAGE_COUNT)
    loader = DataLoader(
        TensorDataset(data.floats().contiguous(), data.labels), workload.batch_size, shuffle=True
    )
    blocks = [
        block
        for name, layer in model.backbone.named_children()
        for block in (layer.children() if name.startswith("layer") else [layer])
    ]

    def train_heads(epochs: int) -> None:
        for (tap, size), head in zip(model.taps.items(), model.heads, strict=True):
            trunk = blocks[: blocks.index(model.backbone.get_submodule(tap)) + 1]
            network = nn.Sequential(*trunk, nn.AdaptiveAvgPool2d(size), nn.Flatten(), head)
            optimizer = torch.optim.Adam(head.parameters())
            for _ in range(epochs):
                _train_epoch(network, optimizer, loader)

    train_heads(1)
    return partial(train_heads, HEAD_EPOCHS)


def _use_default_layout[Model: nn.Module](model: Model) -> Model:
    return model.to(memory_format=torch.contiguous_format)


def _train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[tuple[Tensor, ...]]
) -> None:
    device = next(model.parameters()).device
    for batch in batches:
        images, labels = (tensor.to(device, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
