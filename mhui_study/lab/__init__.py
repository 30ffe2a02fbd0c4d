"""The interactive figures of the tutorials and the explorer."""

# Lazy, so that the explorer starts without importing torch.
lazy from mhui_study.lab.attack_view import fool_a_network
lazy from mhui_study.lab.explorer import explore
lazy from mhui_study.lab.report_links import link_reports
lazy from mhui_study.lab.simplex_view import heads_on_a_simplex
lazy from mhui_study.lab.threshold_view import Scored, read_a_detector
lazy from mhui_study.lab.tutorial_support import evasion_curves, example_folder, gallery

__all__ = [
    "Scored",
    "evasion_curves",
    "example_folder",
    "explore",
    "fool_a_network",
    "gallery",
    "heads_on_a_simplex",
    "link_reports",
    "read_a_detector",
]
