import pytest
import torch
from torch import nn
from torch.nn import functional as F


class SmallNetwork(nn.Module):
    """A grayscale CNN with functional activations and dropout, which flattens with `view`."""

    def __init__(self, class_count=2):
        super().__init__()
        self.conv1, self.norm = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8)
        self.conv2, self.dropout = nn.Conv2d(8, 8, 3, stride=2), nn.Dropout()
        self.fc = nn.Linear(8 * 6 * 6, class_count)

    def forward(self, images):
        maps = F.relu(self.conv2(F.relu(self.norm(self.conv1(images)))))
        return self.fc(self.dropout(maps.view(maps.shape[0], -1)))


@pytest.fixture(scope="session")
def build_network():
    return SmallNetwork


@pytest.fixture(scope="session")
def create_batch():
    """Return a factory of smooth 16×16 images, labelled by their brightness."""

    def create(count, channel_count=1):
        coarse = torch.rand(count, channel_count, 3, 3)
        images = (255 * F.interpolate(coarse, 16, mode="bilinear")).round() / 255
        return images, (images.mean((1, 2, 3)) > 0.5).long()

    return create
