"""The jobs of a study's grid, the attack conditions of a sweep, and sets of heads."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from mhui_core.training.recipes import Settings
from mhui_study.config.values import BackboneName, DatasetLabel, Listed, MethodName

SWEEP_EPSILONS = tuple(n / 20 for n in range(1, 21))
TABLE_EPSILONS = (0.05, 0.1, 0.25, 0.5, 1.0)


class Job(NamedTuple):
    """One point of the grid. `str(job)` is the name of its directory."""

    dataset: str
    backbone: str
    method: str
    seed: int

    def __str__(self) -> str:
        return re.sub(
            r"[/\\:]", "-", f"{self.dataset}_{self.backbone}_{self.method}_seed{self.seed}"
        )


class Exclusion(Settings):
    """A rule that removes jobs from the grid."""

    dataset: Listed[DatasetLabel] = ()
    backbone: Listed[BackboneName] = ()
    method: Listed[MethodName] = ()
    seed: Listed[int] = ()

    def matches(self, job: Job) -> bool:
        """Return whether every non-empty field contains the corresponding value of `job`."""
        return all(not values or getattr(job, field) in values for field, values in self)


class Condition(NamedTuple):
    """An attack with its budget, in pixel units (`epsilon`) and in the paper's units."""

    attack: str
    epsilon: float
    paper_epsilon: float


def select_table_epsilons(paper_epsilons: Sequence[float]) -> list[float]:
    """Return Table 1's five ε if `paper_epsilons` has them all, else up to five evenly spaced."""
    paper_epsilons = sorted(paper_epsilons)
    if set(TABLE_EPSILONS) <= set(paper_epsilons):
        return list(TABLE_EPSILONS)
    return sorted({paper_epsilons[round(n * (len(paper_epsilons) - 1) / 4)] for n in range(5)})


def select_table_conditions(sweep: Sequence[Condition]) -> list[Condition]:
    """Return the conditions of `sweep` whose ε the tables show."""
    epsilons = select_table_epsilons([condition.paper_epsilon for condition in sweep])
    return [condition for condition in sweep if condition.paper_epsilon in epsilons]


def parse_head_indices(text: str, head_count: int) -> tuple[int, ...]:
    """Return the sorted indices, from 1 to `head_count`, that `text` such as "1-3,10" lists."""
    heads: set[int] = set()
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\d+)\s*(?:[-–]\s*(\d+)\s*)?", part)):
            raise ValueError(f"{text!r} is not a set of heads such as '1-3,10'")
        first, last = int(match[1]), int(match[2] or match[1])
        if not 1 <= first <= last <= head_count:
            raise ValueError(f"{text!r} is out of range: head indices run from 1 to {head_count}")
        heads.update(range(first, last + 1))
    if len(heads) < 2:
        raise ValueError(f"{text!r} is a single head; a Dirichlet needs two, quoted as '1-3,10'")
    return tuple(sorted(heads))


def format_head_indices(heads: Iterable[int]) -> str:
    """Return `heads` as ranges, such as "1-3,10"; the inverse of `parse_head_indices`."""
    groups = groupby(enumerate(sorted(heads)), key=lambda pair: pair[1] - pair[0])
    spans = [[head for _, head in group] for _, group in groups]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else f"{span[0]}" for span in spans)
