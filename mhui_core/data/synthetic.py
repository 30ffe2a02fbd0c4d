"""Synthetic out-of-distribution images, for when no second data set is available."""

import torch

from mhui_core.data.images import Images
from mhui_core.utils.contexts import use_seed

FACTOR_COUNT = 50
MAX_IMAGE_COUNT = 4000


def generate_synthetic_images(images: Images) -> Images:
    """Sample from a factor model of `images`, with its variance scaled by 0.01 to 5.

    The samples have the shape and color statistics of `images`, no objects, and the label 0.
    There is one per input image, up to `MAX_IMAGE_COUNT`.
    """
    pixels = images[:MAX_IMAGE_COUNT].pixels.cpu()
    scaled = pixels.flatten(1) / 127.5 - 1
    mean = scaled.mean(0)
    with use_seed(0):
        left, singular_values, right = torch.pca_lowrank(scaled, q=min(FACTOR_COUNT, *scaled.shape))
        loadings = (right * singular_values).T
        residual_std = (scaled - mean - left @ loadings).std(0)
        samples = torch.randn_like(left) @ loadings / len(left) ** 0.5
        samples += residual_std * torch.randn_like(scaled)
        scales = torch.empty(len(samples), 1).uniform_(0.01, 5).sqrt()
    result = ((mean + scales * samples).tanh() + 1) * 127.5
    return Images(result.round().byte().view_as(pixels), torch.zeros(len(pixels), dtype=torch.long))
