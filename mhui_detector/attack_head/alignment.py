"""Align clean scores across kinds of file, so that one threshold serves all of them.

A lossy codec hides much of an attack, so the log-odds of its clean files are near zero, and those
of clean lossless files are far below. Each kind therefore has its own map from log-odds to standard
normal quantiles, and an image gets their mixture under its estimated probabilities of the kinds.
"""

import torch
from torch import Tensor, nn

from mhui_detector.attack_head.post_processing import PRISTINE

# The scores at the knots of the piecewise linear maps: the top 84%, 50%, 21%, 8% and 2% of a kind.
# The last knot is common to all kinds, so that strong evidence outranks any kind's clean outliers.
KNOT_SCORES = (-1.0, 0.0, 0.8, 1.4, 2.05, 2.9)
MIN_KNOT_DISTANCE, LAST_KNOT_DISTANCE = 0.1, 1.0
# The score per unit of log-odds, beyond the first and the last knot.
OUTER_SLOPE = 0.4
# Few images understate a tail. A kind's quantiles are therefore blended with those of a normal
# distribution, which count as this many images, and its variance with that of all kinds.
NORMAL_PRIOR_COUNT, VARIANCE_PRIOR_COUNT = 100, 2
# Near the threshold a p-value falls as exp(−TAIL_RATE·score), and the mixture averages p-values.
TAIL_RATE = 2.0
# The lower bound of a score rises with this slope from this score on, far below any threshold.
FLOOR_START, FLOOR_SLOPE = 1.0, 0.1


class ScoreAlignment(nn.Module):
    """An increasing map from log-odds to scores for each of `kind_count` kinds of file."""

    knots: Tensor
    knot_scores: Tensor

    def __init__(self, kind_count: int) -> None:
        super().__init__()
        self.register_buffer("knot_scores", torch.tensor(KNOT_SCORES))
        self.register_buffer("knots", self.knot_scores.repeat(kind_count, 1))

    def forward(self, log_odds: Tensor, kind_logits: Tensor) -> Tensor:
        """Return the scores, (batch,), for `log_odds`, (batch,), and `kind_logits`, (batch, kinds).

        The flattened score as a pristine file is a lower bound. It ranks an attack that passes for
        noise above most clean images, without flagging noise.
        """
        quantiles = self._standardize(log_odds)
        terms = kind_logits.log_softmax(1) - TAIL_RATE * quantiles
        pristine = quantiles[:, PRISTINE]
        floor = pristine - (1 - FLOOR_SLOPE) * (pristine - FLOOR_START).relu()
        return floor.maximum(-terms.logsumexp(1) / TAIL_RATE)

    def fit(self, log_odds: Tensor, kinds: Tensor) -> None:
        """Set the knots from the `log_odds` of clean images and their `kinds`, both (images,)."""
        probabilities = torch.special.ndtr(self.knot_scores)
        pooled_squares = VARIANCE_PRIOR_COUNT * log_odds.var(correction=0)
        self.knots[:] = log_odds.quantile(probabilities)
        for kind in kinds.unique().tolist():
            values = log_odds[kinds == kind]
            count, mean = len(values), values.mean()
            squares = (values - mean).square().sum() + pooled_squares
            # The factor allows for the error of the mean and of the variance.
            deviation = (squares / (count - 1 + VARIANCE_PRIOR_COUNT)).sqrt() * (1 + 2 / count)
            normal, weight = (
                mean + deviation * self.knot_scores,
                count / (count + NORMAL_PRIOR_COUNT),
            )
            self.knots[kind] = normal.lerp(values.quantile(probabilities), weight)
        self.knots[:, -1] = self.knots[:, -2].max() + LAST_KNOT_DISTANCE
        distances = self.knots.diff().clamp_min(MIN_KNOT_DISTANCE)
        self.knots[:, 1:] = self.knots[:, :1] + distances.cumsum(1)

    def _standardize(self, log_odds: Tensor) -> Tensor:
        """Return each of `log_odds` as a normal quantile of each kind, (batch, kinds)."""
        distances = log_odds[:, None, None] - self.knots
        widths = self.knots[:, 1:] - self.knots[:, :-1]
        heights = self.knot_scores[1:] - self.knot_scores[:-1]
        inner = ((distances[..., :-1] / widths).clamp(0, 1) * heights).sum(2)
        outer = distances[..., -1].relu() - (-distances[..., 0]).relu()
        return self.knot_scores[0] + inner + OUTER_SLOPE * outer
