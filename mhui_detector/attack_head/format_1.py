"""The network of detectors that were saved in format 1. It is loaded, and no longer trained."""

import torch
from torch import Tensor, nn

from mhui_detector.attack_head.residual import (
    ResidualFilters,
    build_convolution_block,
    compute_log_energies,
)

FILTER_COUNT, HIDDEN_UNITS = 160, 64


class Format1Network(ResidualFilters):
    """Log-odds from pooled residual energies and `statistic_count` head statistics."""

    def __init__(self, channel_count: int, statistic_count: int) -> None:
        super().__init__(channel_count, FILTER_COUNT)
        self.residual_encoder = nn.Sequential(
            nn.BatchNorm2d(FILTER_COUNT),
            *build_convolution_block(FILTER_COUNT, HIDDEN_UNITS),
            *build_convolution_block(HIDDEN_UNITS, HIDDEN_UNITS),
        )
        self.statistics_encoder = nn.Sequential(
            nn.BatchNorm1d(statistic_count), nn.Linear(statistic_count, HIDDEN_UNITS), nn.ReLU()
        )
        self.output = nn.Sequential(
            nn.Linear(3 * HIDDEN_UNITS, HIDDEN_UNITS), nn.ReLU(), nn.Linear(HIDDEN_UNITS, 1)
        )

    def forward(self, images: Tensor, head_statistics: Tensor) -> Tensor:
        """Return the log-odds, (batch,), that `images` are adversarial."""
        maps = self.residual_encoder(compute_log_energies(self.compute_responses(images)))
        features = [maps.mean((2, 3)), maps.amax((2, 3)), self.statistics_encoder(head_statistics)]
        log_odds: Tensor = self.output(torch.cat(features, dim=1))
        return log_odds[:, 0]
