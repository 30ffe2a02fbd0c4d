"""The detection methods that `Detector(method=...)` and the attack benchmark can name."""

from mhui_core.registry import Registry, Spec

_BASELINES = "mhui_detector.baselines"

DETECTORS = Registry(
    "detector",
    Spec,
    {
        "attack_head": Spec("Attack head", "mhui_detector.attack_head.method:AttackHead"),
        "robust": Spec("Both heads", "mhui_detector.robust:RobustMethod"),
        "mhui": Spec("MH-UI", "mhui_detector.mhui:MHUI"),
        "softmax": Spec("Softmax baseline", f"{_BASELINES}.softmax:MaxSoftmax"),
        "multi_mahalanobis": Spec("MultiMahalanobis", f"{_BASELINES}.mahalanobis:MultiMahalanobis"),
        "gram": Spec("Gram", f"{_BASELINES}.gram:Gram"),
        "feature_squeezing": Spec("Feature squeezing", f"{_BASELINES}.squeezing:FeatureSqueezing"),
        "mahalanobis_regression": Spec(
            "Mahalanobis + regression", f"{_BASELINES}.regression:MahalanobisRegression"
        ),
        "mutual_information": Spec("Mutual information", f"{_BASELINES}.softmax:MutualInformation"),
    },
)
register_detector = DETECTORS.register
