"""Learned filters for the residual: the directions in which natural images have little energy."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH_SIZE = 5
# The variance that 8-bit quantization adds in every direction. It regularises the whitening.
QUANTIZATION_VARIANCE = 1 / 12 / 255**2
MIN_ENERGY = 0.02


class ResidualFilters(nn.Module):
    """The base of a network whose first layer has `filter_count` filters over whitened patches."""

    whitening: Tensor
    frozen_filters: Tensor | None

    def __init__(self, channel_count: int, filter_count: int) -> None:
        super().__init__()
        direction_count = channel_count * PATCH_SIZE**2
        whitening = torch.zeros(direction_count, channel_count, PATCH_SIZE, PATCH_SIZE)
        self.register_buffer("whitening", whitening)
        self.register_buffer("frozen_filters", None, persistent=False)
        # A filter combines whitened directions at 2×2 offsets, and starts close to one of them.
        weights = torch.randn(filter_count, 2, 2, direction_count) / (12 * direction_count**0.5)
        weights += torch.eye(filter_count, 4 * direction_count).view_as(weights)
        self.filter_weights = nn.Parameter(weights.permute(0, 3, 1, 2))

    def fit_whitening(self, clean_images: Tensor) -> None:
        """Scale the principal directions of the patches of `clean_images` to equal variance."""
        patches = F.unfold(_pad_images(clean_images.cpu()), PATCH_SIZE, stride=3)
        variances, directions = torch.linalg.eigh(patches.transpose(0, 1).flatten(1).double().cov())
        scaled = directions * (variances + QUANTIZATION_VARIANCE).rsqrt()
        self.whitening.copy_(scaled.T.reshape(self.whitening.shape))

    def freeze(self) -> None:
        """End training, and precompute the filters, which cost more than scoring one image."""
        self.eval().requires_grad_(False)
        self.frozen_filters = self._compute_filters().to(self.whitening.dtype)

    def compute_responses(self, images: Tensor) -> Tensor:
        """Return the filters' responses to `images` at a stride of 2, in at least float32."""
        with torch.autocast(images.device.type, enabled=False):
            filters = (
                self._compute_filters() if self.frozen_filters is None else self.frozen_filters
            )
            centered = (_pad_images(images) - 0.5).contiguous(memory_format=torch.channels_last)
            dtype = self._get_convolution_dtype()
            return F.conv2d(centered.to(dtype), filters.to(dtype), stride=2).to(images.dtype)

    def _compute_filters(self) -> Tensor:
        dtype = self._get_convolution_dtype()
        return F.conv_transpose2d(self.filter_weights.to(dtype), self.whitening.to(dtype))

    def _get_convolution_dtype(self) -> torch.dtype:
        # CUDA rounds the inputs of float32 convolutions to TF32, which erases the residual.
        return torch.float64 if self.whitening.is_cuda else self.whitening.dtype


def compute_log_energies(responses: Tensor) -> Tensor:
    """Return the log energy per 2×2 `responses`, on which an amplitude is an offset."""
    return (F.avg_pool2d(responses * responses, 2, ceil_mode=True) + MIN_ENERGY).log()


def build_convolution_block(
    input_channels: int, output_channels: int, size: int = 1, stride: int = 1
) -> list[nn.Module]:
    """Return a padded convolution with a kernel of `size`, a BatchNorm and a ReLU."""
    convolution = nn.Conv2d(input_channels, output_channels, size, stride, size // 2, bias=False)
    return [convolution, nn.BatchNorm2d(output_channels), nn.ReLU()]


def _pad_images(images: Tensor) -> Tensor:
    """Pad only images that are smaller than a filter, since padding adds a residual itself."""
    height, width = (max(0, PATCH_SIZE + 1 - side) for side in images.shape[2:])
    return F.pad(images, (0, width, 0, height), "replicate") if height or width else images
