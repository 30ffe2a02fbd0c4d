"""A logistic regression on each layer's Mahalanobis distance (Lee et al., 2018).

It is trained on the attack head's attacks as lossless files, against pristine and post-processed
clean images. Unlike the published method, it has no input preprocessing, and the regression reads
the logarithms of the distances.
"""

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from mhui_core.data.images import Images, quantize_to_8_bits
from mhui_detector.attack_head.examples import MIN_MEAN_PERTURBATION
from mhui_detector.attack_head.post_processing import post_process_images, sample_kinds
from mhui_detector.attack_head.training_attacks import compute_perturbations
from mhui_detector.baselines.mahalanobis import MultiMahalanobis

# The fraction of the images that trains the regression. The Gaussians are fitted to the others.
REGRESSION_FRACTION = 0.1


class MahalanobisRegression(MultiMahalanobis):
    """The regression's log-odds of an attack."""

    def fit(self, classifier: nn.Module, images: Images) -> None:
        count = round(REGRESSION_FRACTION * len(images))
        super().fit(classifier, images[count:])
        inputs, targets = [], []
        for batch, _ in images[:count].iterate_batches(10, self.device):
            benign, adversarial = _generate_examples(self.classifier, batch)
            examples = torch.cat([benign, adversarial])
            inputs.append(self._compute_log_distances(self.read_features(examples)[0]).cpu())
            targets.append(torch.arange(len(examples)) >= len(benign))
        scaler = StandardScaler()
        standardized = scaler.fit_transform(torch.cat(inputs).numpy())
        regression = LogisticRegression(max_iter=1000).fit(standardized, torch.cat(targets).numpy())
        weights = regression.coef_[0] / scaler.scale_
        self.weights = torch.from_numpy(weights).float().to(self.device)
        self.bias = float(regression.intercept_[0] - weights @ scaler.mean_)

    def score_features(self, features: list[Tensor], logits: Tensor) -> Tensor:
        return self._compute_log_distances(features) @ self.weights + self.bias

    def _compute_log_distances(self, features: list[Tensor]) -> Tensor:
        return self.compute_distances(features).clamp_min(1e-30).log()


def _generate_examples(classifier: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return three benign examples for each of `images`, and up to three adversarial ones."""
    copies = [post_process_images(images, sample_kinds(len(images))) for _ in range(2)]
    adversarial = quantize_to_8_bits(images[:, None] + compute_perturbations(classifier, images))
    is_perturbed = (adversarial - images[:, None]).abs().mean((2, 3, 4)) > MIN_MEAN_PERTURBATION
    return torch.cat([images, *copies]), adversarial[is_perturbed]
