"""The attack head's network: the log-odds of an attack, standardised for the kind of file.

It has two inputs. The residual is the image's content in the patch directions where natural images
have almost none; noise fills those directions evenly, and a gradient does not. The statistics
measure how far the heads, or the logits of a smaller image, agree with the classifier.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_detector.attack_head.alignment import ScoreAlignment
from mhui_detector.attack_head.residual import (
    ResidualFilters,
    build_convolution_block,
    compute_log_energies,
)

FILTER_COUNT, ENCODER_WIDTH, HIDDEN_UNITS = 96, 64, 128
PATTERN_INPUTS, PATTERN_COUNT = 32, 48
# Responses are clipped to this many standard deviations, so that edges do not mask a pattern.
MAX_RESPONSE = 2


class AttackNetwork(ResidualFilters):
    """The network for images with `channel_count` channels and `kind_count` kinds of file.

    `statistic_count` is the number of statistics of the classifier's logits.
    """

    def __init__(self, channel_count: int, statistic_count: int, kind_count: int) -> None:
        super().__init__(channel_count, FILTER_COUNT)
        self.energy_norm = nn.BatchNorm2d(FILTER_COUNT)
        # Energies discard the signs; patterns of signed responses survive a codec better.
        self.pattern_encoder = nn.Sequential(
            nn.Conv2d(FILTER_COUNT, PATTERN_INPUTS, 1, bias=False),
            *build_convolution_block(PATTERN_INPUTS, PATTERN_COUNT, size=3, stride=2),
        )
        self.residual_encoder = nn.Sequential(
            *build_convolution_block(FILTER_COUNT + PATTERN_COUNT, ENCODER_WIDTH),
            *build_convolution_block(ENCODER_WIDTH, ENCODER_WIDTH, size=3),
        )
        self.residual_projection = nn.Linear(ENCODER_WIDTH, HIDDEN_UNITS)
        self.statistics_encoder = nn.Sequential(
            nn.BatchNorm1d(statistic_count), nn.Linear(statistic_count, ENCODER_WIDTH), nn.ReLU()
        )
        # It starts at zero, because the other layers are first trained without statistics.
        self.statistics_projection = nn.Linear(ENCODER_WIDTH, HIDDEN_UNITS, bias=False)
        nn.init.zeros_(self.statistics_projection.weight)
        self.output = nn.Linear(HIDDEN_UNITS, 1 + kind_count)
        self.alignment = ScoreAlignment(kind_count)

    def forward(self, images: Tensor, statistics: Tensor) -> Tensor:
        """Return the scores of `images`, (batch,), given a row of `statistics` for each."""
        scores: Tensor = self.alignment(*self.classify(self.encode(images), statistics))
        return scores

    def encode(self, images: Tensor) -> Tensor:
        """Return the residual features, (batch, features), averaged over each of `images`."""
        responses = self.compute_responses(images)
        energies = self.energy_norm(compute_log_energies(responses))
        patterns = self.pattern_encoder(F.hardtanh(responses, -MAX_RESPONSE, MAX_RESPONSE))
        features: Tensor = self.residual_encoder(torch.cat([energies, patterns], 1)).mean((2, 3))
        return features

    def classify(self, features: Tensor, statistics: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the log-odds of an attack, (batch,), and the kinds' logits, (batch, kinds)."""
        hidden = self.residual_projection(features)
        if statistics is not None:
            hidden = hidden + self.statistics_projection(self.statistics_encoder(statistics))
        outputs = self.output(hidden.relu())
        return outputs[:, 0], outputs[:, 1:]
