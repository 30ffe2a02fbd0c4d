"""The evaluation of detectors: attack, quantize, post-process, score and tabulate.

The exports are lazy, so that validating the names of corruptions does not import torch.
"""

lazy from mhui_detector.evaluation.engine import Evaluation
lazy from mhui_detector.evaluation.protocol import AttackCondition, EvaluationProtocol
lazy from mhui_detector.evaluation.summary import EvaluationSummary, summarize_evaluation

__all__ = [
    "AttackCondition",
    "Evaluation",
    "EvaluationProtocol",
    "EvaluationSummary",
    "summarize_evaluation",
]
