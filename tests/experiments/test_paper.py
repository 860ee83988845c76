"""The files for a paper, and reports on runs with a warm-up, on supervised runs and on runs from a checkpoint."""

import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text
from scipy import stats

from grpo.errors import InputError
from grpo.experiments.report import column
from grpo.experiments.report.command import run_report
from grpo.experiments.report.method import method_paragraph
from grpo.experiments.report.study import read_study
from grpo.experiments.report.summary import summarise
from grpo.experiments.report.tables import for_terminal
from tests.support.reports import add_facts, write_mixed_run, write_run, write_supervised_run
from tests.support.runs import read_jsonl, write_jsonl

pytestmark = pytest.mark.usefixtures("no_notes")
NAMES = [
    "k3-as-loss,beta=0.01",
    r"[a] & 5% $x^2$ #1 a_b {c} ~ \input{d}",
    "*<b>e</b>* | `f` [g](https://h.example) \\|",
    'two\n\nlines -- "é" β 中',
    "W" * 45,
    *(f"a-rather-long-name,algorithm.kl.beta=0.{n},train.learning_rate=1e-05,train.epochs=2" for n in range(1, 6)),
]
ENDS = [(0.5, 0.6, 0.7), (0.7, 0.81, 0.92)]  # on `easy` in each seed, for the first arm and for the others
WARM_UP = "supervised={data: /home/me/worked.jsonl, steps: 6, batch_size: 4, learning_rate: 0.001}"


def method_of(*folders):
    return method_paragraph(read_study(folders))


def write_ablation(folder, runs):
    """`runs` has each arm's run folders, in the order of their seeds. The first arm is the baseline."""
    entries = [
        {"arm": arm, "grid": {}, "baseline": next(iter(runs)) if number else None, "seed": seed, "steps": 4}
        | {"path": str(run.relative_to(folder)), "error": None}
        for number, (arm, folders) in enumerate(runs.items())
        for seed, run in enumerate(folders)
    ]
    (folder / "ablation.json").write_text(json.dumps({"format_version": 1, "name": "a", "runs": entries}))
    return folder


def rendered(path):
    """The page as a Markdown parser reads it, without the notice in its first line."""
    text = path.read_text().partition("\n")[2]
    return ElementTree.fromstring(f"<p>{MarkdownIt().enable(['table', 'strikethrough']).render(text)}</p>")


@pytest.fixture
def no_figures(monkeypatch):
    for name in ("save_figures", "save_pdfs"):  # which take seconds
        monkeypatch.setattr(f"grpo.experiments.report.command.{name}", lambda *_: [])


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """An ablation's folder with its report, and the figures that its PDF files were made from."""
    folder, figures, save_pdf = tmp_path_factory.mktemp("paper"), {}, column.save_pdf
    runs = {
        name: [
            write_mixed_run(
                folder / f"{n}-{seed}", f"algorithm.kl.beta={0.01 * (n + 1):g}", seed=seed, end=(end, n / 20)
            )
            for seed, end in enumerate(ENDS[n > 0])
        ]
        for n, name in enumerate(NAMES)
    }
    for log in folder.glob("*/*.jsonl"):
        write_jsonl(
            log, [{k.replace("tidy", "$t_&$"): v for k, v in row.items() if "hard" not in k} for row in read_jsonl(log)]
        )

    def keep(figure, path):
        save_pdf(figure, path)
        boxes = [
            (text, text.get_window_extent()) for text in figure.findobj(Text) if text.get_text() and text.get_visible()
        ]
        parts = [axes.get_tightbbox() for axes in figure.axes]
        figures[path.stem] = figure.bbox, boxes, parts, figure.legends[0].get_window_extent()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column, "save_pdf", keep)
        patch.setattr("grpo.experiments.report.command.save_figures", lambda *_: [])
        patch.setattr("grpo.experiments.report.figures.MOST_SOURCES", 0)
        run_report([write_ablation(folder, runs)], None)
    return folder, figures


def test_the_markdown_table_has_the_intervals_and_names_stay_text(hostile):
    page = rendered(hostile[0] / "table.md")
    assert {node.tag for node in page.iter()} == {"p", "table", "thead", "tbody", "tr", "th", "td", "strong"}
    rows = [["".join(node.itertext()) for node in row] for row in page.findall("table")[1].iter("tr")]
    assert rows[0][:7] == ["arm", "seeds", "prompts", "reward", "pass@1", "math reward", "$t_&$ reward"]
    assert [row[0] for row in rows[2:3] + rows[3::2]] == [name.replace("\n", "\\n") for name in NAMES]
    low, high = stats.ttest_rel(ENDS[1], ENDS[0]).confidence_interval()
    assert (rows[4][0], rows[4][4]) == (f"minus {NAMES[0]}", f"+0.210 ± {(high - low) / 2:.3f}")
    assert rows[4][4] in [node.text for node in page.iter("strong")]
    assert rows[4][6] not in [node.text for node in page.iter("strong")]  # the arms are identical in it


def test_the_paragraph_is_the_same_text_in_markdown_and_in_the_page(hostile):
    (paragraph,) = rendered(hostile[0] / "method.md")
    in_page = re.search('<p id="method">([^<]*)</p>', (hostile[0] / "report.html").read_text())[1]
    assert (len(paragraph), paragraph.text) == (0, html.unescape(in_page).replace("\n", "\\n"))
    assert f"{NAMES[2]} has algorithm.kl.beta=0.03;" in paragraph.text


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler")
@pytest.mark.parametrize("options", ["", "twocolumn"])
def test_the_latex_compiles_fits_the_page_and_names_stay_text(hostile, tmp_path, options):
    for name in ("table.tex", "method.tex"):
        shutil.copy(hostile[0] / name, tmp_path)
    body = r"\usepackage{booktabs}\begin{document}\input{method}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(rf"\documentclass[{options}]{{article}}{body}")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stdout
    assert not re.findall("Overfull.*|.*too large.*", done.stdout)
    text = "".join(subprocess.check_output(["pdftotext", "-raw", tmp_path / "paper.pdf", "-"], text=True).split())
    for piece in ("[a]&5%", "#1a", "{c}", r"\input{d}", "*<b>e</b>*|", r"two\n\nlines--", "β[U+4E2D]", "+0.210±0.025"):
        assert piece in text


def test_each_pdf_fits_a_column_with_legible_text_and_its_legend_apart(hostile):
    folder, figures = hostile
    assert set(figures) == {"frontier", "reward-against-kl", "training", "held-out", "time"}
    for name, (page, texts, parts, legend) in figures.items():
        content = (folder / "figures" / f"{name}.pdf").read_bytes()
        width, height = map(float, re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+) \]", content).groups())
        assert width == pytest.approx(3.3 * 72), name
        assert height < 9 * 72, name
        assert (b"/FontFile2" in content, b"/Type3" in content) == (True, False), name
        assert min(text.get_fontsize() for text, _ in texts) >= 7, name
        for box in (legend, *parts):
            assert page.contains(*box.min), name
            assert page.contains(*box.max), name
        assert not any(legend.overlaps(part) for part in parts), name
    labels = [box for text, box in figures["frontier"][1] if text.get_text().startswith("β =")]
    assert {box.count_overlaps(labels) for box in labels} == {1}
    shown = {"".join(text.get_text().split()) for text, _ in figures["training"][1]}
    assert {f"{name}(n=3)".replace(" ", "") for name in (*NAMES[:3], *NAMES[4:])} <= shown
    assert {'two\\n\\nlines--"é"β[U+4E2D](n=3)', "$t_&$reward"} <= shown


@pytest.mark.parametrize("name", ["table.tex", "table.md", "method.tex", "method.md", "figures/training.pdf"])
def test_a_users_file_beside_an_earlier_report_is_not_overwritten(hostile, tmp_path, no_figures, name):
    run, files = write_run(tmp_path / "a"), tmp_path / "r-files"
    shutil.copytree(hostile[0] / "figures", files / "figures")
    for _ in range(2):  # its own files are
        run_report([run], tmp_path / "r.html")
    (files / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is not a report"):
        run_report([run], tmp_path / "r.html")
    assert (files / name).read_text() == "mine"


def test_the_paragraph_on_an_ablation(tmp_path):
    arms = {"k3": [], "rl": ["algorithm.kl.term=none", "train.learning_rate=3e-6"], "coin": ["control=random"]}
    runs = {
        arm: [write_mixed_run(tmp_path / f"{arm}{seed}", "lora.rank=8", *own, seed=seed) for seed in range(3)]
        for arm, own in arms.items()
    }
    for run in tmp_path.iterdir():
        add_facts(run, model_revision="0123456789" * 4, pass_rewards={"easy": ["math"]})
    add_facts(runs["rl"][1], status="failed", error="/home/me/x.py")
    assert method_of(write_ablation(tmp_path, runs)) == (
        "The arm k3 trains a LoRA adapter (rank 8, alpha 32) of HuggingFaceTB/SmolLM2-135M-Instruct (revision "
        "012345678901) by reinforcement learning on 16 prompts from arithmetic. Samples are scored by math (weight 1) "
        "and tidy (weight 0.5). The objective is grpo (group-mean baseline, scale group, token-ratio, sample-mean "
        "aggregation), k3-as-loss by token, beta 0.04. Groups whose advantages are all zero are thinned at random, "
        "and weighted to keep the expected gradient. Training takes 4 steps, each with 8 prompts and 8 samples a "
        "prompt, drawn at temperature 1 with at most 20 new tokens. The optimiser is AdamW, whose learning rate falls "
        "from 1e-05 on a linear schedule. It is evaluated on 40 held-out prompts from arithmetic, by 2 samples a "
        "prompt at temperature 1 with at most 20 new tokens. Whether a sample passes goes by its math reward, which "
        "must reach 1. Compared with k3, rl has algorithm.kl.term=none and train.learning_rate=3e-06; coin has "
        "control=random. In coin, as a control, the reward in training is a fair coin, and that in evaluation is the "
        "real one. In k3 and coin, seeds 0, 1 and 2 finished. In rl, seeds 0 and 2 finished, and seed 1 failed; only "
        "the finished count. A result is the mean over seeds, with a 95% interval from Student's t distribution. "
        "Differences from the baseline, k3, are paired by seed, and their intervals are not corrected for the number "
        "of comparisons."
    )


@pytest.mark.parametrize(
    ("overrides", "said", "unsaid"),
    [
        ([], "Seed 0 finished. Each result is from a single seed, so it has no interval.", "95%|Differences|also"),
        (["eval.temperature=0", "eval.samples=1"], "by greedy decoding", "1 sample"),
        (["teacher.name=big/model", "rewards=[]"], "The teacher is big/model. The objective is the sampled", "scored"),
        (["environment={tools: [calculator], max_turns: 3}"], "at most 3 turns with the tool calculator", "None"),
        (["algorithm.kl.schedule=linear", "algorithm.kl.final_beta=0"], "algorithm.kl.final_beta=0.0", "None"),
        (["train.passes=2"], "2 times the training prompts in 4 steps", "100"),
        (["train.steps=9"], "Seed 0 ended early at step 4", "None"),
        ([WARM_UP, "supervised.steps=0", "supervised.weight=0.5"], "4 worked examples from worked.jsonl", "warm-up"),
    ],
)
def test_the_paragraph_follows_the_config(tmp_path, overrides, said, unsaid):
    text = method_of(write_run(tmp_path / "a", *overrides))
    assert said in text
    assert not re.search(unsaid, text)


def test_the_paragraph_says_what_stands_in_for_held_out_prompts(tmp_path):
    text = method_of(write_run(tmp_path / "a", held_out=False))
    assert "not evaluated on held-out prompts, so its results are means over the last tenth" in text


def test_no_path_and_no_secret_gets_into_a_file_for_a_paper(tmp_path, no_figures):
    def own(n):
        reward = f"{{function: '/private/{n}/r.py:score', settings: {{api_key: sk-private-{n}, at: /private/{n}}}}}"
        return [
            *(f"{key}=/private/{key}-{n}" for key in ("model.name", "model.reference", "teacher.name")),
            f"data.train=/private/rows-{n}.jsonl",
            f"data.system_prompt=private {n}",
            f"environment.tools=['/private/tools.py:look_{n}']",
            f"rewards=[{reward}{', {name: math}' * n}]",
        ]

    studies = [tmp_path / "private" / name for name in ("one", "two")]
    for n, folder in enumerate(studies):
        write_ablation(folder, {"arm": [write_run(folder / "run", *own(n))]})
    run_report(studies, tmp_path / "r.html")
    for name in ("table.tex", "table.md", "method.tex", "method.md"):
        assert "private" not in (tmp_path / "r-files" / name).read_text()
    text = rendered(tmp_path / "r-files" / "method.md")[0].text
    assert "The arm one/arm trains the local model model.name-0 by" in text
    for piece in ("two/arm has model.name=model.name-1", "rows-1.jsonl", "its own data.system_prompt", "1.name=math"):
        assert piece in text


def test_a_fork_and_a_run_from_a_checkpoint_are_told_apart(tmp_path):
    fork = {"step": 2, "evaluation": None, "changes": ["algorithm.kl.beta"]}
    plain, forked = write_run(tmp_path / "plain"), add_facts(write_run(tmp_path / "forked", seed=1), fork=fork)
    assert "those of a shared base run, and the fork changes algorithm.kl.beta." in method_of(forked)
    add_facts(forked, fork=fork | {"checkpoint": "/private/checkpoints/step-000002"})
    text, summary = method_of(plain, forked), summarise(read_study([plain, forked]))
    assert "In forked, a run's steps up to step 2 are those of an earlier run" in text
    assert "private" not in text
    assert [arm.fork_at for arm in summary.arms] == [None, 2]
    assert [note[:19] for note in summary.notes if "step 2" in note] == ["forked goes on from"]


def test_the_evaluation_before_a_warm_up_and_the_interval_over_prompts_are_no_results(tmp_path, no_figures):
    run = add_facts(write_mixed_run(tmp_path / "a", WARM_UP), worked_examples=50)
    write_jsonl(write_supervised_run(run / "supervised") / "eval.jsonl", [{"step": 0, "pass@1": 0.01}])
    assert [(own.status, own.steps) for own in summarise(read_study([run / "supervised"])).runs] == [("finished", 5)]
    rows = [{"step": -6, "pass@1": 0.01, "reward/mean": 0.02}, *read_jsonl(run / "eval.jsonl")]
    ends = {f"{source}pass@1/{end}": 0.5 for source in ("", "source/easy/") for end in ("low", "high")}
    write_jsonl(run / "eval.jsonl", [row | ends for row in rows])
    lines = run_report([run], tmp_path / "r.html")
    files = {path.name: path.read_text() for path in (tmp_path / "r-files").iterdir()}
    (arm,) = json.loads(files["summary.json"])["arms"]
    found = [arm[when]["pass@1"]["mean"] for when in ("before_warm_up", "start", "metrics")]
    assert found == pytest.approx([0.01, 0.75 * 0.2 + 0.25 * 0.1, 0.75 * 0.6 + 0.25 * 0.3])
    assert re.match(r"before the warm-up +1 +40 +0\.020 +0\.010 +- ", lines[2])
    assert lines[3].startswith("after the warm-up ")
    assert ",-6," not in files["curves.csv"]
    assert not [name for name, text in files.items() if "pass@1/" in text]
    assert "warm-up on 50 worked examples from worked.jsonl, for 6 steps of 4 examples" in files["method.md"]
    assert re.search(r"After the warm-up</h4>.*?Let me think", (tmp_path / "r.html").read_text(), re.DOTALL)
    write_jsonl(run / "eval.jsonl", rows[:1])
    (run / "metrics.jsonl").unlink()
    (arm,) = summarise(read_study([add_facts(run, status="running")])).arms
    assert (arm.step, arm.metrics, arm.start) == (None, {}, {})


def test_supervised_runs_get_a_loss_curve_and_a_paragraph_without_rl(tmp_path):
    runs = [write_supervised_run(tmp_path / f"a{seed}", seed=seed) for seed in range(2)]
    runs.append(write_supervised_run(tmp_path / "b", "supervised.learning_rate=0.5"))
    run_report(runs, tmp_path / "r.html")
    files = tmp_path / "r-files"
    summary = json.loads((files / "summary.json").read_text())
    assert [(arm["step"], arm["metrics"]["train/supervised/loss"]["mean"]) for arm in summary["arms"]] == [(5, 0.2)] * 2
    assert not [note for note in summary["notes"] if "early" in note or "β" in note]
    assert "supervised loss" in ElementTree.parse(files / "figures" / "training.svg").getroot().itertext()
    assert {path.stem for path in files.glob("figures/*.pdf")} == {path.stem for path in files.glob("figures/*.svg")}
    text = rendered(files / "method.md")[0].text
    assert "by supervised learning on 50 worked examples from worked.jsonl, for 5 steps of 16 examples" in text
    assert ", supervised.learning_rate=0.5 has supervised.learning_rate=0.5." in text
    assert not re.search("reinforcement|reward|objective|KL|sample", text)


def test_an_evaluated_supervised_run_is_no_seed_of_an_rl_run(tmp_path):
    tuned = write_supervised_run(tmp_path / "tuned", "data.eval=arithmetic", "rewards=[{name: math}]", seed=1)
    write_jsonl(tuned / "eval.jsonl", [{"step": n, "pass@1": n / 10, "prompts": 7} for n in (0, 5)])
    assert re.match(r"tuned +1 +7 +0\.500", for_terminal(summarise(read_study([tuned])))[2])
    text = method_of(tuned, write_run(tmp_path / "rl"))
    assert re.search("arm rl trains .* by reinforcement .* arm tuned trains .* by supervised .* on 7 held-out", text)
