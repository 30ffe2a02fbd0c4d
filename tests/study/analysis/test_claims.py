from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhui_core.metrics import (
    auroc,
    compute_auroc_standard_error,
    compute_block_means,
    compute_delong_placements,
)
from mhui_study.analysis import paper, readings
from mhui_study.analysis.claim_evaluation import evaluate_claims
from mhui_study.analysis.claims import PAPER_METHODS
from mhui_study.analysis.intervals import AUROC_DEVIATION_FACTOR, Estimate, estimate_difference
from mhui_study.analysis.paper import SCORES
from mhui_study.analysis.verdicts import (
    FAILS,
    HOLDS,
    INCONCLUSIVE,
    UNTESTED,
    Comparison,
    decide_verdict,
    find_deciding_comparison,
)
from mhui_study.config.grid import SWEEP_EPSILONS, TABLE_EPSILONS
from mhui_study.results import Results

FORMAT_1 = Path(__file__).parents[2] / "stored" / "format-1"
HEAD_SETS = paper.TABLE_1["heads"].unique()


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5), st.booleans()), min_size=2),
    st.integers(2, 9),
)
def test_blocks_average_to_the_auroc(images, blocks):
    clean, adversarial, mask = map(torch.tensor, zip(*images, strict=True))
    mean = compute_block_means(compute_delong_placements(clean, adversarial, mask), blocks).mean()
    assert mean.item() == pytest.approx(auroc(clean, adversarial[mask]).item(), nan_ok=True)


def test_standard_error_of_successful_attacks_matches_repeated_experiments():
    clean, mask = torch.randn(1500, 200), torch.arange(200) % 4 == 0
    adversarial = 0.7 * clean + 0.7 * torch.randn(1500, 200) + 1
    deviation = auroc(clean, adversarial[:, mask]).std().item()
    assert compute_auroc_standard_error(clean, adversarial, mask).mean() == pytest.approx(
        deviation, rel=0.07
    )


def test_paired_intervals_cover_the_true_difference_and_are_narrow():
    # Scores N(0, 1) against N(shift, 1) have an AUROC of Φ(shift / √2).
    shifts, shared = torch.tensor([1.2, 1.0]), torch.randn(2, 400, 1, 1, 523)
    clean, adversarial = 0.9 * shared + 0.19**0.5 * torch.randn(2, 400, 2, 1, 523)
    blocks = compute_block_means(
        compute_delong_placements(clean, adversarial + shifts[:, None, None]), 50
    )
    differences = [
        estimate_difference(*map(pd.DataFrame, pair.numpy()), deviation_factor=0) for pair in blocks
    ]
    expected = -100 * torch.special.ndtr(shifts / 2**0.5).diff().item()
    coverage = np.mean(
        [
            difference.compute_interval()[0] < expected < difference.compute_interval()[1]
            for difference in differences
        ]
    )
    assert 0.92 < coverage < 0.98
    unpaired = estimate_difference(pd.DataFrame(blocks[0, 0].numpy()), None, deviation_factor=0)
    assert (
        np.mean([difference.standard_error for difference in differences])
        < 0.7 * unpaired.standard_error
    )


def create_measurement(*values):
    return pd.DataFrame([[value, value] for value in values])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([82], [80], INCONCLUSIVE),  # One seed cannot rank close methods,
        ([95], [80], HOLDS),  # but it can rank distant ones.
        ([70], [90], FAILS),
        ([72, 82.1, 91.9], [70, 80, 90], HOLDS),  # Seeds that agree can rank close ones.
        ([80, 95, 83], [81, 80, 82], INCONCLUSIVE),
        ([100] * 3, [100] * 3, INCONCLUSIVE),
    ],
)
def test_seed_count_limits_the_resolvable_difference(first, second, expected):
    difference = estimate_difference(
        create_measurement(*first), create_measurement(*second), AUROC_DEVIATION_FACTOR
    )
    assert decide_verdict([[Comparison("", difference)]]) == expected


def test_three_seeds_give_students_interval():
    assert estimate_difference(
        create_measurement(89, 90, 91), None, 0
    ).compute_interval() == pytest.approx((90 - 4.303 / 3**0.5, 90 + 4.303 / 3**0.5), abs=0.001)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([[2.1, 2.1, 2.1, 2.1]], HOLDS),
        ([[9, 9, 9, 1]], INCONCLUSIVE),
        ([[-2.1]], FAILS),
        ([[9, 9, 9, -2.1]], INCONCLUSIVE),  # One of four may deviate that far by chance.
        ([[9, 9, 9, -2.6]], FAILS),
        ([[9], [9], [9], [-9], [-9]], HOLDS),
        ([[9], [9], [0], [-9], [-9]], INCONCLUSIVE),
        ([[9], [9], [-9], [-9], [-9]], FAILS),
    ],
)
def test_verdict_rule(groups, expected):
    compared = [[Comparison("", Estimate(z, 1, np.inf)) for z in group] for group in groups]
    assert decide_verdict(compared) == expected


class SyntheticRun(dict):
    """Three identical seeds, in which head accuracy rises with depth and MH-UI's AUROC is 90."""

    def __init__(
        self,
        aurocs,
        accuracy=90,
        images=2000,
        pretrained=False,
        dataset="cifar10",
        attack="fgsm",
        split="test",
    ):
        self.settings, self.attack, self.split = [(dataset, "googlenet")], attack, split
        self.manifest = {"data": {dataset: {"test_images": images}}}
        self.parameters = SimpleNamespace(pretrained=pretrained)
        self["auroc_blocks"] = self.create_blocks(
            ["method", "attack", "heads", "score", "paper_epsilon"],
            [
                (*key, "1-10", score, eps, value)
                for key, value in ({("mhui", "fgsm"): 90} | aurocs).items()
                for score, eps in product(SCORES, SWEEP_EPSILONS)
            ],
        )
        self["accuracy_blocks"] = self.create_blocks(
            ["method", "head"],
            [("mhui", head, 70 + 2 * head) for head in range(1, 11)]
            + [(baseline, 1, accuracy) for baseline in PAPER_METHODS[1:]],
        )
        self["combination_blocks"] = self.create_blocks(
            ["heads", "score", "paper_epsilon"],
            [
                (heads, score, eps, 90 if heads == "1-10" else 95 if score == "entropy" else 80)
                for heads, score, eps in product(HEAD_SETS, SCORES, TABLE_EPSILONS)
            ],
        )

    def create_blocks(self, columns, rows):
        table = pd.DataFrame(rows, columns=[*columns, "value"])
        table = table.assign(block_1=table["value"] - 0.1, block_2=table["value"] + 0.1)
        table = table.merge(pd.DataFrame({"seed": range(3)}), how="cross")
        return table.assign(dataset=self.settings[0][0], backbone="googlenet")


AUROCS = {(baseline, "fgsm"): 80 for baseline in ("mc_dropout", "dpn", "dsui", "softmax")} | {
    ("rkl", "fgsm"): 91,
    ("mean", "fgsm"): 93,
    ("mhui", "noise"): 89,
    ("mhui", "fgsm_heads"): 89,
}


def get_claim_column(run, column="verdict"):
    claims, _ = evaluate_claims(run)
    return claims.query("score != 'max_probability'").set_index("claim")[column].to_dict()


def test_each_claim_on_a_study_with_known_verdicts():
    claims, comparisons = evaluate_claims(SyntheticRun(AUROCS))
    assert claims.query("score != 'max_probability'").set_index("claim")["verdict"].to_dict() == (
        dict.fromkeys(["1", "3", "4b", "6b", "8"], HOLDS)
        | dict.fromkeys(["2", "4a", "6a", "7"], FAILS)
    )
    assert claims.query("claim == '2'")["verdict"].tolist() == [HOLDS, FAILS]
    weakest = claims.query("claim == '4a'").iloc[0]
    assert (weakest["comparison"], weakest["estimate"], weakest["seeds"]) == (
        "MH-UI − RKL",
        -1,
        "3",
    )
    assert len(comparisons.query("claim == '4a'")) == 2 * 4


@pytest.mark.parametrize(
    "options", [{"images": 1999}, {"pretrained": True}, {"attack": "pgd"}, {"split": "calibration"}]
)
def test_run_outside_the_rules_scope_gets_estimates_and_no_verdicts(options):
    claims, _ = evaluate_claims(SyntheticRun(AUROCS, **options))
    assert set(claims["verdict"]) == {UNTESTED} and claims["estimate"].notna().all()


def test_an_edited_score_gets_no_verdict_on_the_papers_claims():
    run = SyntheticRun(AUROCS)
    run.manifest["score_definitions"] = {"entropy": "custom code 0123"}
    claims, _ = evaluate_claims(run)
    assert claims["verdict"].eq(UNTESTED).tolist() == claims["score"].eq("entropy").tolist()


def test_missing_or_unconverged_baseline_gives_no_verdict():
    reasons = get_claim_column(SyntheticRun(AUROCS, accuracy=60), "reason")
    assert {claim for claim, reason in reasons.items() if reason} == {"3", "4a", "4b"}
    incomplete = {key: value for key, value in AUROCS.items() if key[0] != "rkl"}
    del incomplete["dpn", "fgsm"]
    assert get_claim_column(SyntheticRun(incomplete))["4a"] == UNTESTED
    assert "DPN, RKL" in get_claim_column(SyntheticRun(incomplete), "reason")["4a"]


def test_claims_are_evaluated_only_where_the_paper_makes_them():
    assert get_claim_column(SyntheticRun(AUROCS, dataset="svhn-subset"))["5a"] == FAILS
    assert set(get_claim_column(SyntheticRun(AUROCS, dataset="mine"))) == {"6a", "6b", "7", "8"}


def test_a_version_without_blocks_gets_no_verdicts():
    claims, comparisons = evaluate_claims(Results(FORMAT_1))
    assert set(claims["verdict"]) == {UNTESTED}
    assert claims["reason"].str.contains("auroc_blocks.csv").all()
    assert comparisons.empty


def test_a_runs_blocks_agree_with_its_tables(finished):
    results = Results(finished.version)
    for blocks, name, value in (
        ("auroc_blocks", "auroc", "auroc"),
        ("combination_blocks", "combinations", "auroc"),
        ("accuracy_blocks", "accuracy", "accuracy"),
    ):
        merged = results[name].merge(results[blocks])
        assert set(merged["method"]) == set(results[name]["method"])
        means = merged.filter(like="block_").mean(axis=1)
        assert means.tolist() == pytest.approx(merged[value].tolist(), abs=0.006)
    head_mean = results["variants"].query(
        "variant.str.contains('mean of the heads') and heads == '1-8'"
    )
    merged = head_mean.assign(method="mean").merge(results["auroc_blocks"])
    means = merged.filter(like="block_").mean(axis=1)
    assert means.tolist() == pytest.approx(head_mean["auroc"].tolist(), abs=0.006)
    assert set(pd.read_csv(finished.version / "tables/claims.csv")["verdict"]) == {UNTESTED}


@given(st.lists(st.lists(st.floats(-5, 5), min_size=1, max_size=4), min_size=1, max_size=5))
def test_deciding_interval_implies_the_verdict(values):
    groups = [[Comparison("", Estimate(value, 1, np.inf)) for value in row] for row in values]
    comparison, count = find_deciding_comparison(groups)
    low, high = comparison.estimate.compute_interval(count)
    assert decide_verdict(groups) == (HOLDS if low > 0 else FAILS if high < 0 else INCONCLUSIVE)


def test_interval_is_widened_only_where_that_decides():
    def find_count(*values):
        group = [Comparison("", Estimate(value, 1, np.inf)) for value in values]
        return find_deciding_comparison([group])[1]

    assert [find_count(9, 9, 9, value) for value in (3, 0, -2.1, -3)] == [1, 1, 4, 4]


def test_readings_are_ranked_and_changed_verdicts_marked():
    run = SyntheticRun(AUROCS)
    all_heads = run["auroc_blocks"].query("method == 'mhui' and attack == 'fgsm'")
    default = pd.concat([all_heads, run["combination_blocks"].query("heads != '1-10'")])
    default = default.assign(method="mhui", attack="fgsm", variant="default")
    better = default.assign(variant="better", block_1=default["value"] + 3)
    better["block_2"] = better["block_1"] + 0.1
    single_score = default.query("score == 'entropy'").assign(variant="α₀", score="precision")
    run["variant_blocks"] = pd.concat([default, single_score, better], ignore_index=True)
    run["variants"] = run["variant_blocks"].rename(columns={"block_1": "auroc"})

    verdicts = readings.evaluate_readings(run)
    changed = verdicts.query("is_changed")[["variant", "claim", "score", "verdict"]]
    assert set(changed.itertuples(index=False, name=None)) == {
        ("better", "4a", "max_probability", HOLDS),
        ("better", "4a", "entropy", HOLDS),
        ("α₀", "2", "max_probability", FAILS),
    }
    assert readings.rank_readings(run, verdicts)["variant"].tolist() == ["better", "default", "α₀"]


def test_distance_from_table_1_is_the_rms_error_of_the_mean_over_seeds():
    table = paper.TABLE_1.rename(columns={"family": "dataset", "paper_mean": "auroc"})
    table = table.assign(backbone="googlenet", method="mhui")
    offsets = np.where(table["score"] == "entropy", 3, -4)
    variants = [table.assign(variant="offset", auroc=table["auroc"] + offsets)]
    variants += [table.assign(variant="exact", auroc=table["auroc"] + d) for d in (-1, 1)]
    variants += [table.assign(variant="offset", backbone="resnet18")]
    run = SyntheticRun(AUROCS)
    run["variants"] = pd.concat(variants, ignore_index=True)
    distances = readings.compute_table_1_distances(run).set_index("variant")
    assert distances["rms_distance"].to_dict() == pytest.approx(
        {"exact": 0, "offset": 12.5**0.5}, abs=1e-4
    )
    assert distances["value_count"].tolist() == [50, 50]
