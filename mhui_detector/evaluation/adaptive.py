"""The adaptive evaluation: per image, the worst of several attacks that know the detector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mhui_core.attacks.gradient import pgd
from mhui_core.data.images import Images, quantize_to_8_bits
from mhui_detector.evaluation.adaptive_attacks import (
    AdaptiveAttacker,
    SearchEffort,
    has_class_scores,
)
from mhui_detector.evaluation.engine import CLEAN, Evaluation
from mhui_detector.evaluation.protocol import ADAPTIVE_ATTACKS, WORST_CASE, WORST_CASE_DOUBLED
from mhui_detector.evaluation.tables import compute_rate


@dataclass(frozen=True)
class AdaptiveEvaluation:
    """Attacks on the first `image_count` correctly classified images of `evaluation`.

    The detectors must be `Detector`s. A success at one of `epsilons`, in pixel units, also counts
    at the larger ones.
    """

    evaluation: Evaluation
    epsilons: Sequence[float]
    image_count: int = 500
    effort: SearchEffort = field(default_factory=SearchEffort)
    attacks: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Keys of `ADAPTIVE_ATTACKS` by detector name; by default, all that apply."""
    _results: dict[tuple[str, str, float, bool], Tensor] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def images(self) -> Images:
        """The attacked images."""
        return self.evaluation.clean[self.evaluation.compute_is_correct()][: self.image_count]

    def list_attacks(self, name: str) -> list[str]:
        """Return the attacks on the detector `name`."""
        is_applicable = has_class_scores(self._get_method(name))
        attacks = self.attacks.get(name, list(ADAPTIVE_ATTACKS))
        return [attack for attack in attacks if attack != "multi_target_pgd" or is_applicable]

    def search(self, name: str, attack: str, eps: float, *, doubled: bool = False) -> Tensor:
        """Return whether `attack` evades the detector `name` at `eps`, for each of `images`.

        `doubled` spends twice the steps and queries, on the images that no attack has succeeded on.
        """
        if (key := (name, attack, eps, doubled)) in self._results:
            return self._results[key]
        evaluation, images = self.evaluation, self.images
        effort = self.effort.double() if doubled else self.effort
        is_attacked = torch.ones(len(images), dtype=torch.bool)
        if doubled:
            is_attacked = ~torch.stack([*self._search_within(name, eps).values()]).any(0)

        def run_batches() -> Tensor:
            threshold, scores = evaluation.compute_threshold(name), evaluation.compute_scores(name)
            attacker = AdaptiveAttacker(self._get_method(name), threshold, scores, effort)
            batches = images[is_attacked].iterate_batches(evaluation.batch_size, evaluation.device)
            results = [attacker.run(attack, x, labels, eps).cpu() for x, labels in batches]
            return is_attacked.masked_scatter(is_attacked, torch.cat([is_attacked[:0], *results]))

        inputs = {"attack": attack, "eps": eps, "effort": effort, "is_attacked": is_attacked}
        self._results[key] = evaluation.run_stage("adaptive", run_batches, CLEAN, name, **inputs)
        return self._results[key]

    def search_undefended(self, eps: float, *, quantize: bool) -> Tensor:
        """Return whether plain PGD at `eps` changes the prediction for each of `images`."""
        evaluation, images = self.evaluation, self.images
        options = evaluation.protocol.attack_options.get("pgd", {})

        def run_batches() -> Tensor:
            model, results = evaluation.fused_classifier, [torch.zeros(0, dtype=torch.bool)]
            for batch, labels in images.iterate_batches(evaluation.batch_size, evaluation.device):
                adversarial = pgd(model, batch, labels, eps=eps, **options)
                logits = model(quantize_to_8_bits(adversarial) if quantize else adversarial)
                results.append((logits.argmax(1) != labels).cpu())
            return torch.cat(results)

        inputs = {"eps": eps, "quantize": quantize, "options": options, "count": len(images)}
        return evaluation.run_stage("undefended", run_batches, CLEAN, None, **inputs)

    def tabulate(self, name: str) -> pd.DataFrame:
        """Return the success rate in percent on the detector `name`, per ε and `attack`.

        The attack `WORST_CASE` succeeds where any attack does, and `WORST_CASE_DOUBLED` also where
        one does with twice the steps and queries.
        """
        rows, is_evaded = [], torch.zeros(len(self.images), dtype=torch.bool)
        for eps in sorted(self.epsilons):
            results = self._search_within(name, eps)
            doubled = [self.search(name, attack, eps, doubled=True) for attack in results]
            results[WORST_CASE] = torch.stack([*results.values()]).any(0)
            is_evaded = torch.stack([is_evaded, results[WORST_CASE], *doubled]).any(0)
            rows += [
                (name, eps, attack, compute_rate(is_success), len(is_success))
                for attack, is_success in (results | {WORST_CASE_DOUBLED: is_evaded}).items()
            ]
        return pd.DataFrame(rows, columns=["method", "epsilon", "attack", "success", "images"])

    def _search_within(self, name: str, max_eps: float) -> dict[str, Tensor]:
        epsilons = [eps for eps in self.epsilons if eps <= max_eps]
        return {
            attack: torch.stack([self.search(name, attack, eps) for eps in epsilons]).any(0)
            for attack in self.list_attacks(name)
        }

    def _get_method(self, name: str) -> Any:
        detector: Any = self.evaluation.detectors[name]
        return detector.fitted_method
