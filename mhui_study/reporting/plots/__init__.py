"""The figures of the ε sweep. Each function takes tidy tables and returns a matplotlib figure."""

lazy from mhui_study.reporting.plots.ablation import plot_head_contributions, plot_subset_aurocs
lazy from mhui_study.reporting.plots.sweep import (
    plot_accuracy_by_epsilon,
    plot_adversarial_examples,
    plot_auroc_by_epsilon,
    plot_sweep,
)
lazy from mhui_study.reporting.plots.training import plot_head_curves, plot_training_curves

__all__ = [
    "plot_accuracy_by_epsilon",
    "plot_adversarial_examples",
    "plot_auroc_by_epsilon",
    "plot_head_contributions",
    "plot_head_curves",
    "plot_subset_aurocs",
    "plot_sweep",
    "plot_training_curves",
]
