"""Calibrated detectors of adversarial images for any classifier.

The exports are lazy, so that reading the registry does not import torch.
"""

from mhui_detector.registry import register_detector
lazy from mhui_core.data.resizing import Resizing
lazy from mhui_detector.detector import DetectionResult, Detector
lazy from mhui_detector.method import DetectionMethod
lazy from mhui_detector.validation import WeakDetectorError

__all__ = [
    "DetectionMethod",
    "DetectionResult",
    "Detector",
    "Resizing",
    "WeakDetectorError",
    "register_detector",
]
