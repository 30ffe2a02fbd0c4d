"""Multi-head uncertainty inference: models, attacks and the Dirichlet fit."""

# Lazy, so that parameters validate without importing torch.
lazy from mhui_core import attacks, dirichlet
lazy from mhui_core.data.images import Images
lazy from mhui_core.data.loading import load_dataset
lazy from mhui_core.methods.base import Batch, Method
lazy from mhui_core.metrics import auroc
lazy from mhui_core.models.adapter import ClassifierAdapter
lazy from mhui_core.models.builders import build_backbone, load_pretrained
lazy from mhui_core.models.multihead import MultiHead
lazy from mhui_core.registry import (
    register_attack,
    register_backbone,
    register_method,
    register_score,
)
lazy from mhui_core.sweep import fgsm_sweep
lazy from mhui_core.training.classifier import train_classifier
lazy from mhui_core.training.heads import train_heads
lazy from mhui_core.training.recipes import HeadRecipe, Recipe
lazy from mhui_detector import Detector

__all__ = [
    "Batch",
    "ClassifierAdapter",
    "Detector",
    "HeadRecipe",
    "Images",
    "Method",
    "MultiHead",
    "Recipe",
    "attacks",
    "auroc",
    "build_backbone",
    "dirichlet",
    "fgsm_sweep",
    "load_dataset",
    "load_pretrained",
    "register_attack",
    "register_backbone",
    "register_method",
    "register_score",
    "train_classifier",
    "train_heads",
]
