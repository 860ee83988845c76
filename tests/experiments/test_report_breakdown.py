"""Each evaluation set, each reward and each control apart, against figures worked out by hand."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest
from scipy import stats

from grpo.config.loading import load_config
from grpo.experiments.report.command import run_report
from grpo.experiments.report.notes import fairness_notes
from grpo.experiments.report.statistics import Difference, Estimate
from grpo.experiments.report.study import read_study
from grpo.experiments.report.summary import summarise
from grpo.experiments.report.tables import for_terminal, format_estimate
from tests.support.reports import write_manifest, write_mixed_run
from tests.support.runs import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("no_notes")
# pass@1 on easy and hard, by seed. Every arm starts at STARTS.
STARTS = [(0.2, 0.1), (0.3, 0.1), (0.1, 0.1)]
ENDS = {
    "base": [(0.6, 0.1), (0.8, 0.0), (0.7, 0.05)],  # gains 0.4, 0.5 and 0.6 on easy, and loses on hard
    "random": [(0.3, 0.1), (0.45, 0.2), (0.15, 0.0)],  # gains 0.1, 0.15 and 0.05 on easy
    "format": [(0.7, 0.1), (0.7, 0.1), (0.7, 0.1)],  # gains 0.5, 0.4 and 0.6 on easy
}


def summary_of(*folders):
    return summarise(read_study(folders))


def rows_of(path, **wanted):
    with path.open() as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("controls")
    for arm, ends in ENDS.items():
        for seed, (start, end) in enumerate(zip(STARTS, ends, strict=True)):
            control = None if arm == "base" else arm
            write_mixed_run(folder / "runs" / arm / f"seed-{seed}", seed=seed, start=start, end=end, control=control)
    write_manifest(folder, {"base": None, "random": "base", "format": "base"})
    (folder / "figures").mkdir()
    for name in ("held-out-7.svg", "mine.svg"):
        (folder / "figures" / name).touch()
    text = "\n".join(run_report([folder], None))
    return folder, json.loads((folder / "summary.json").read_text()), text


def test_summary_json_has_each_set_and_each_reward(report):
    summary = report[1]
    base = summary["arms"][0]
    means = {key: value["mean"] for key, value in base["metrics"].items()}
    expected = {
        "pass@1": 0.75 * 0.7 + 0.25 * 0.05,
        "source/easy/pass@1": 0.7,
        "source/hard/pass@1": 0.05,
        "source/easy/reward": 0.7 + 0.4,
        "source/easy/reward/tidy": 0.8,
        "source/hard/reward/tidy": 0.4,
        "reward/tidy": 0.7,
        "source/easy/truncated/fraction": 0.1,
    }
    assert {key: means[key] for key in expected} == pytest.approx(expected)
    assert not {"reward/std", "reward/math/parsed", "prompts"} & set(summary["titles"])
    assert (summary["format_version"], summary["sets"]) == (1, ["easy", "hard"])
    assert base["start"]["source/easy/pass@1"] == pytest.approx(
        {"n": 3, "mean": 0.2, "low": -0.0484, "high": 0.4484}, abs=1e-4
    )
    assert base["prompts"] == {"prompts": 40, "source/easy/prompts": 30, "source/hard/prompts": 10}
    assert summary["arms"][1]["differences"]["source/easy/pass@1"]["mean"] == pytest.approx(0.3 - 0.7)


def test_the_csv_files_have_them_after_the_columns_of_version_1(report):
    folder = report[0]
    (row,) = rows_of(folder / "summary.csv", arm="base", metric="source/hard/reward/math")
    assert list(row)[12:] == ["verdict", "set", "prompts", "start", "start_low", "start_high"]
    assert (row["set"], row["prompts"], float(row["start"]), float(row["mean"])) == (
        "hard",
        "10",
        pytest.approx(0.1),
        pytest.approx(0.05),
    )
    (row,) = rows_of(folder / "runs.csv", arm="base", seed="1")
    assert list(row)[5:10] == ["reward/mean", "pass@1", "kl/per_token", "kl/per_sequence", "length/mean"]
    keys = ("start/source/easy/pass@1", "source/easy/pass@1", "source/easy/prompts")
    assert [float(row[key]) for key in keys] == pytest.approx([0.3, 0.8, 30])
    for samples, metric, expected in [
        ("held-out", "source/easy/pass@1", [0.2, 0.45, 0.7]),
        ("training", "groups/equal_fraction", [0.1, 0.2, 0.3, 0.4]),
        ("training", "source/easy/truncated/fraction", [0.4, 0.3, 0.2, 0.1]),
    ]:
        rows = rows_of(folder / "curves.csv", arm="base", samples=samples, metric=metric)
        assert [float(row["mean"]) for row in rows] == pytest.approx(expected)


def test_the_terminal_has_a_table_for_each_set_with_one_shared_start(report):
    text = report[2]
    easy, hard = re.split(r"Evaluation set \w+:\n", text)[1:]
    assert re.match(r"arm +seeds +prompts +reward +pass@1 +math reward +tidy reward\n", easy)
    assert re.search(r"\nbefore training +3 +30 +0\.40 ± 0\.25 +0\.200 ± 0\.248 .*\nbase +3 +30 +1\.10 ± 0\.25 ", easy)
    assert re.search(r"\nbefore training +3 +10 +0\.300 ± 0\.000 ", hard)
    assert re.search(r"\nrandom \(control\) .*\n  minus base +-0\.40 ± 0\.33 ", easy)
    assert not re.search(r"-0\.0* ", text)


def test_the_figures_have_each_set_and_replace_only_a_reports_own(report):
    folder = report[0] / "figures"
    names = {"reward-against-kl", "time", "mine", *(k + n for k in ("training", "held-out") for n in ("", "-1", "-2"))}
    assert {path.stem for path in folder.glob("*.svg")} == names
    assert {"hard", "pass@1", "tidy reward"} <= set(ElementTree.parse(folder / "held-out-2.svg").getroot().itertext())
    texts = {"share of equal groups", "share truncated", "blind reward (controls only)", "random (control, n = 3)"}
    assert texts <= set(ElementTree.parse(folder / "training.svg").getroot().itertext())


def test_the_gain_beyond_a_control_is_paired_by_seed(report):
    folder, summary, text = report
    found = {(entry["control"], entry["metric"]): entry for entry in summary["controls"]}
    assert len(found) == len(summary["controls"]) == 2 * 2 * 3  # controls, figures, and sets with the pool
    entry = found["random", "source/easy/pass@1"]
    assert [entry[part]["mean"] for part in ("gain", "control_gain", "beyond")] == pytest.approx([0.5, 0.1, 0.4])
    interval = stats.ttest_rel([0.4, 0.5, 0.6], [0.1, 0.15, 0.05]).confidence_interval()
    assert (entry["beyond"]["low"], entry["beyond"]["high"]) == pytest.approx(interval)
    assert (entry["beyond"]["verdict"], entry["share_beyond"]) == ("higher", pytest.approx(0.8))
    assert found["format", "source/easy/pass@1"]["beyond"]["verdict"] == "within noise"
    assert found["random", "source/hard/pass@1"]["share_beyond"] is None  # the arm lost there
    (row,) = rows_of(folder / "controls.csv", control="random", metric="source/easy/reward")
    assert [float(row[key]) for key in ("gain", "control_gain", "beyond", "share_beyond")] == pytest.approx(
        [0.7, 0.3, 0.4, 4 / 7]
    )
    assert (
        "In pass@1 on easy, base gained +0.500 ± 0.248 and the control random +0.100 ± 0.124. "
        "Beyond the control that is +0.400 ± 0.329 (higher), or 80% of the gain."
    ) in text
    assert [note for note in summary["notes"] if not note.startswith("Each interval stands alone")] == [
        "pass@k goes by the first reward, math."
    ]


def test_a_controls_blind_reward_is_never_shown_as_the_real_one(report, tmp_path):
    metrics = {row["metric"] for row in rows_of(report[0] / "curves.csv", arm="random", samples="training")}
    assert {"reward/control", "reward/math"} <= metrics
    assert not {"reward/mean", "source/easy/reward"} & metrics
    folders = [write_mixed_run(tmp_path / str(kind), "data.eval=null", control=kind) for kind in (None, "random")]
    for folder in folders:
        (folder / "eval.jsonl").unlink()
    ordinary, control = summary_of(*folders).arms
    assert "train/reward/mean" in ordinary.metrics.keys() - control.metrics.keys()
    assert control.metrics["train/reward/math"].mean == pytest.approx(0.75 * 0.6 + 0.25 * 0.3)


def test_a_browser_shows_each_set_and_the_controls(report, visit):
    look = """[...document.querySelectorAll("#summary-2 tr, #controls tr")]
        .map(row => [...row.cells].map(cell => cell.innerText))"""
    rows = visit(report[0] / "report.html", look)[1]
    assert rows[0][:7] == ["arm", "seeds", "prompts", "reward", "pass@1", "math reward", "tidy reward"]
    assert rows[2][:7] == ["base", "3", "10", "0.250 ± 0.124", "0.050 ± 0.124", "0.050 ± 0.124", "0.400 ± 0.000"]
    gains = ["+0.500 ± 0.248", "+0.100 ± 0.124", "+0.400 ± 0.329\nhigher", "80%"]
    assert ["base", "random", "pass@1 on easy", "3", *gains] in rows


def test_the_names_of_sets_and_rewards_and_the_gold_answer_stay_text(tmp_path, visit):
    folder, markup = write_mixed_run(tmp_path / "a"), "<img src=beacon.png><b>$x^$"
    for path in (folder / "eval.jsonl", *folder.glob("samples/eval-*")):
        path.write_text(re.sub(r'easy|tidy|(?<="answer": ")\d+', markup, path.read_text()))
    (folder / "metrics.jsonl").unlink()  # it has none of these names, and its figures are slow to draw
    run_report([folder], page := tmp_path / "r.html")
    look = """({markup: document.querySelectorAll("b, img[src$=png]").length, text: document.body.innerText})"""
    asked, seen = visit(page, look)
    assert (asked, seen["markup"]) == ([page.as_uri()], 0)
    for text in (
        f"Evaluation set {markup}",
        f"{markup} reward",
        f"gold answer {markup} · reward 1.25 · math 1 · {markup}",
    ):
        assert text in seen["text"]


def test_an_arm_meets_the_control_at_its_own_grid_point_over_the_seeds_they_share(tmp_path):
    baselines, grids = {}, {}
    for beta, gain in ((0.1, 0.1), (0.2, 0.2)):
        for arm, control, seeds in (("base", None, 2), ("random", "random", 1)):
            name = f"{arm},beta={beta}"
            baselines[name], grids[name] = control and f"base,beta={beta}", {"algorithm.kl.beta": beta}
            for seed in range(seeds):
                end = (0.2 + (gain if control else 0.4 + seed / 5), 0.1)
                folder = tmp_path / "runs" / name / f"seed-{seed}"
                write_mixed_run(folder, f"algorithm.kl.beta={beta}", seed=seed, end=end, control=control)
    write_manifest(tmp_path, baselines, grids)

    def compared():
        found = [entry for entry in summary_of(tmp_path).controls if entry.metric == "source/easy/pass@1"]
        return [(entry.arm, entry.control, entry.gain.n, entry.gain.mean, entry.beyond.mean) for entry in found]

    first = ("base,beta=0.1", "random,beta=0.1", 1, pytest.approx(0.4), pytest.approx(0.3))
    assert compared() == [first, ("base,beta=0.2", "random,beta=0.2", 1, pytest.approx(0.4), pytest.approx(0.2))]
    (tmp_path / "runs" / "random,beta=0.2" / "seed-0" / "run.json").unlink()
    assert compared() == [first]


def test_arms_that_start_apart_have_a_row_each_and_are_compared_by_their_own_gains(tmp_path):
    ours = write_mixed_run(tmp_path / "a", start=(0.2, 0.2), end=(0.6, 0.6))
    theirs = write_mixed_run(tmp_path / "b", start=(0.4, 0.4), end=(0.5, 0.5), control="format")
    summary = summary_of(ours, theirs)
    labels = [line.split("  ")[0] for line in for_terminal(summary)[2:6]]
    assert labels == ["a, before training", "a", "b, before training", "b (control)"]
    assert (summary.controls[0].metric, summary.controls[0].beyond.mean) == ("pass@1", pytest.approx(0.4 - 0.1))


def test_a_released_run_with_only_two_figures_for_each_set_gets_them(tmp_path):
    folder = write_mixed_run(tmp_path / "a")
    later = re.compile(r"source/\w+/(?!reward$|pass@1$)")
    rows = [{k: v for k, v in row.items() if not later.match(k)} for row in read_jsonl(folder / "eval.jsonl")]
    write_jsonl(folder / "eval.jsonl", rows)
    text = "\n".join(for_terminal(summary_of(folder)))
    assert re.search(r"set hard:\narm +seeds +prompts +reward +pass@1\n.*\na +1 +- +0\.500 +0\.300\n", text)


@pytest.mark.parametrize("length", ["train.steps=4", "train.passes=2"])
def test_a_run_that_was_ended_early_counts_where_it_ended(tmp_path, length):
    for seed, steps in enumerate((4, 2)):
        write_mixed_run(tmp_path / "runs" / "a" / f"seed-{seed}", length, seed=seed, steps=steps)
    summary = summary_of(write_manifest(tmp_path, {"a": None}))
    (arm,) = summary.arms
    assert (arm.seeds, arm.step, arm.metrics["source/easy/pass@1"].mean) == ([0, 1], None, pytest.approx(0.6))
    assert "a was ended early, and is measured where it ended: seed 1 at step 2." in summary.notes
    extended = summary_of(write_manifest(tmp_path, {"a": None}, steps=8))
    assert [run.status for run in extended.runs] == ["unfinished"] * 2


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Estimate(3, -1e-9, -2e-9, 0.0), "0.0 ± 0.0"),
        (Difference(3, 0.0, 0.0, 0.0, "identical"), "0.0 ± 0.0"),
        (Difference(3, -0.012, -0.016, -0.008, "lower"), "-0.012 ± 0.004"),
        (Difference(3, -0.01, -0.31, 0.29, "within noise"), "0.0 ± 0.3"),
        (Difference(1, 0.004, None, None, "too few seeds to tell"), "+0.0040"),
        (Difference(3, 2e-12, 1e-12, 3e-12, "higher"), "+2.0e-12 ± 1.0e-12"),
    ],
)
def test_zero_has_no_sign_and_a_difference_never_reads_as_none(value, text):
    assert format_estimate(value, decimals=1) == text


@pytest.mark.parametrize(
    ("override", "note"),
    [
        ("model.revision=abc", "do not start from the same weights"),
        ("train.passes=1", "different amounts of training"),
        ("rollout.stop=[END]", "not evaluated in the same way"),
        ("rollout.top_p=0.5", "not the policy's (b)"),
        ("data.shuffle=false", "do not see the same prompts"),
    ],
)
def test_settings_that_make_arms_unlike_get_a_note(override, note):
    configs = {
        name: load_config("quickstart", ["eval.drift=true", *own]) for name, own in (("a", []), ("b", [override]))
    }
    assert note in "\n".join(fairness_notes(configs))
