"""Reports on run folders whose figures are known."""

import csv
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scipy import stats
from typer.testing import CliRunner

from grpo.cli import app
from grpo.errors import InputError
from grpo.experiments.report.command import run_report
from grpo.experiments.report.study import read_study
from grpo.experiments.report.summary import curve, summarise
from grpo.experiments.report.tables import for_terminal
from tests.support.reports import write_run
from tests.support.runs import ROOT, read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("no_notes")
HOSTILE = "</pre><script>document.title='ran'</script><img src='beacon.png'>{{ 7 * 7 }} &amp;"
NAMES = ["=1+1", "<b>$\\x$</b>\x1b[31m"]
VERSION_1 = ROOT / "tests" / "runs" / "version_1" / "run"
NONE = "algorithm.kl.term=none"


def summary_of(*folders):
    return summarise(read_study(folders))


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder, entries = tmp_path_factory.mktemp("hostile"), []
    for number, name in enumerate(NAMES):
        for seed in range(3):
            path, reward = f"runs/{number}/seed-{seed}", 0.5 - number * (0.2 + 0.01 * seed)
            write_run(folder / path, f"data.system_prompt={name}", seed=seed, reward=reward, completion=HOSTILE)
            entry = {"arm": name, "grid": {}, "baseline": NAMES[0] if number else None, "seed": seed, "path": path}
            entries.append(entry | {"steps": 4, "error": None})
    entries.append(entries[-1] | {"seed": 3, "path": "runs/1/seed-3", "error": HOSTILE})
    (folder / "ablation.json").write_text(json.dumps({"format_version": 1, "name": "<i>a</i>", "runs": entries}))
    result = CliRunner().invoke(app, ["report", str(folder)])
    assert result.exit_code == 0, result.stderr
    return folder, result.stdout


def test_the_page_asks_for_nothing_and_text_stays_text(hostile, tmp_path, visit):
    page = hostile[0] / "report.html"
    unguarded, control = tmp_path / "unguarded.html", tmp_path / "control.html"
    unguarded.write_text(re.sub("<meta http-equiv.*", "", page.read_text()))
    control.write_text(HOSTILE)
    look = """({title: document.title, markup: document.querySelectorAll("script, b, i").length,
        drawn: [...document.images].map(image => image.naturalWidth > 0),
        texts: [...document.querySelectorAll(".completion, #runs pre")].map(node => node.textContent)})"""
    for path in (page, unguarded):
        asked, seen = visit(path, look)
        assert asked == [path.as_uri()]
        assert seen == {"title": "<i>a</i>", "markup": 0, "drawn": [True] * 4, "texts": [HOSTILE] * 9}
    asked, seen = visit(control, look)  # the test can see both faults
    assert (seen["title"], asked[1:]) == ("ran", [(tmp_path / "beacon.png").as_uri()])


def test_a_name_stays_text_in_the_csv_files_the_figures_and_the_terminal(hostile):
    folder, table = hostile
    for name in ("summary.csv", "runs.csv", "curves.csv"):
        with (folder / name).open() as file:
            assert {row["arm"] for row in csv.DictReader(file)} == {"'=1+1", NAMES[1]}
    with (folder / "summary.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["baseline"])
    assert (row["baseline"], float(row["difference"]), row["verdict"]) == ("'=1+1", pytest.approx(-0.21), "lower")
    assert (
        "<b>$\\x$</b>\\x1b[31m (n = 3)" in ElementTree.parse(folder / "figures" / "training.svg").getroot().itertext()
    )
    assert (folder / "figures" / "reward-against-kl.png").read_bytes().startswith(b"\x89PNG")
    assert "\x1b" not in table
    assert re.search(r"3 of 4, 1 failed +- +0\.290 ± 0\.025 .*\n +minus =1\+1 +-0\.210 ± 0\.025", table)
    assert "against =1+1. Identical: KL per sequence, entropy. Lower: reward." in table


def test_runs_that_differ_only_in_their_seed_make_an_arm(tmp_path):
    ours, theirs = [0.5, 0.7, 0.6], [0.45, 0.72, 0.5]
    folders = [write_run(tmp_path / f"a{seed}", seed=seed, reward=reward) for seed, reward in enumerate(theirs)]
    folders += [write_run(tmp_path / f"b{seed}", NONE, seed=seed, reward=ours[seed]) for seed in (2, 0, 1)]
    summary = summary_of(*folders, folders[0])
    assert [arm.name for arm in summary.arms] == ["algorithm.kl.term=k3-as-loss", "algorithm.kl.term=none"]
    gap = summary.arms[1].differences["reward/mean"]
    assert (gap.low, gap.high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert gap.verdict == "within noise"
    assert list(summary.settings) == ["algorithm.kl.term"]
    assert {phase: s for phase, s in summary.time[summary.arms[0].name].items() if s} == {"learn": 8, "eval": 7}


def test_thinning_parts_runs_only_where_it_acts(tmp_path):
    for name, more, arms in (("k3", [], 2), ("none", [NONE], 1)):
        runs = [
            write_run(tmp_path / f"{name}{seed}", f"algorithm.thinning={thins}", *more, seed=seed)
            for seed, thins in enumerate(["false", "true"])
        ]
        assert len(summary_of(*runs).arms) == arms


def test_a_repeated_seed_is_not_counted_as_another(tmp_path):
    summary = summary_of(write_run(tmp_path / "a"), write_run(tmp_path / "b"))
    assert [(arm.name, arm.seeds) for arm in summary.arms] == [("a", [0]), ("b", [0])]
    assert "too few" in summary.notes[-1]


def test_a_run_in_progress_is_shown_and_does_not_drag_a_mean_down(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = write_run(Path("done"), reward=0.8)
    behind = write_run(Path("behind"), seed=1, reward=0.1, steps=2, status="running")
    alone = write_run(Path("alone"), NONE, reward=0.3, steps=2, status="running")
    with (alone / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "rew')
    summary = summary_of(done, behind, alone)
    first, second = summary.arms
    assert (first.seeds, first.metrics["reward/mean"].mean, first.provisional) == ([0], 0.8, False)
    assert (second.step, second.metrics["reward/mean"].mean, second.provisional, second.differences) == (
        2,
        0.3,
        True,
        {},
    )
    assert "provisional" in "\n".join(for_terminal(summary))


def test_without_held_out_prompts_the_last_tenth_of_training_stands_in(tmp_path):
    (arm,) = summary_of(write_run(tmp_path / "a", steps=20, reward=1.0, held_out=False)).arms
    assert arm.metrics["train/reward/mean"].mean == pytest.approx((0.95 + 1.0) / 2)


def test_a_run_with_a_teacher_and_no_reward_is_reported_by_its_kl_to_the_teacher(tmp_path):
    run = write_run(tmp_path / "a", "teacher.name=large", "rewards=[]")
    for log in (run / "metrics.jsonl", run / "eval.jsonl"):
        write_jsonl(log, [{"step": row["step"], "teacher/kl": 1 - row["step"] / 8} for row in read_jsonl(log)])
    header, before, after = for_terminal(summary_of(run))[:3]
    assert header.endswith("KL to the teacher")
    assert (before.split()[-1], after.split()[-1]) == ("1.00", "0.50")


def test_changed_data_under_the_same_name_is_noticed(tmp_path):
    folders = [write_run(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    for path in (folder / "run.json" for folder in folders):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"fingerprints": {"data.train": str(path)}}))
    assert "data.train did not hold the same" in "\n".join(summary_of(*folders).notes)


def test_a_run_that_has_lost_its_last_evaluation_is_left_out(tmp_path):
    folders = [write_run(tmp_path / str(seed), seed=seed) for seed in range(3)]
    write_jsonl(folders[1] / "eval.jsonl", read_jsonl(folders[1] / "eval.jsonl")[:-1])
    (arm,) = summary_of(*folders).arms
    assert (arm.seeds, arm.step, arm.metrics["reward/mean"].mean) == ([0, 2], 4, 0.5)


def test_runs_that_inherit_another_evaluation_temperature_get_a_note(tmp_path):
    summary = summary_of(write_run(tmp_path / "a"), write_run(tmp_path / "b", "rollout.temperature=0.3"))
    assert "eval.temperature, so they are not evaluated in the same way" in summary.notes[0]


def test_a_long_curve_is_binned_within_each_run():
    points = curve([[{"step": n, "x": n + shift} for n in range(1, end)] for shift, end in ((0, 1001), (2, 151))], "x")
    assert list(points) == list(range(3, 1000, 5))
    assert (points[3].n, points[3].mean) == (2, 4)


def test_a_run_in_progress_and_the_stored_version_1_run_get_a_report(tmp_path):
    done = write_run(tmp_path / "done")
    behind = write_run(tmp_path / "behind", seed=1, steps=2, status="running")
    run_report([done, behind, VERSION_1], tmp_path / "new" / "r.html")
    runs = json.loads((tmp_path / "new" / "r-files" / "summary.json").read_text())["runs"]
    assert (runs[1]["status"], runs[2]["path"]) == ("unfinished", str(VERSION_1))


def test_the_stored_version_1_run_gets_a_table():
    lines = for_terminal(summary_of(VERSION_1))
    assert re.match(r"before training +1 +2 +0\.125 ", lines[1])
    assert re.match(r"run +1, at step 2 +2 +0\.125 ", lines[2])


def test_bad_input_is_refused_and_nothing_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = write_run(Path("runs/a"))
    Path("report.html").write_text("mine")
    Path("runs/new-files").mkdir()
    Path("runs/new-files/runs.csv").write_text("mine")
    for paths, out, message in [
        ([Path("runs")], Path("r.html"), r"write runs/\*"),
        ([run], run / "metrics.jsonl", r"\.html"),
        ([run], None, "not overwritten"),
        ([run], Path("report.html"), "not overwritten"),
        ([run], Path("runs/new.html"), "runs.csv is not a report"),
    ]:
        with pytest.raises(InputError, match=message):
            run_report(paths, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.html", "runs"]
