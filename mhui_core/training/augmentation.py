"""Random crops and flips of a whole batch in one gather, on the batch's device."""

import torch
from torch.nn import functional as F

from mhui_core.data.images import Images

PADDING = 4


def augment_images(batch: Images, *, flip: bool) -> Images:
    """Shift each image by up to `PADDING` pixels, pad with black, and mirror half if `flip`."""
    count, height, width, _ = batch.pixels.shape
    device = batch.pixels.device
    top, left = torch.randint(2 * PADDING + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height, device=device)
    columns = left + torch.arange(width, device=device)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(batch.pixels, (0, 0, PADDING, PADDING, PADDING, PADDING))
    image_indices = torch.arange(count, device=device)[:, None, None]
    return Images(padded[image_indices, rows[:, :, None], columns[:, None, :]], batch.labels)
