"""`grpo report`: writing the page and the files beside it, and picking the completions that the page shows."""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2

from grpo.errors import InputError, public_errors
from grpo.experiments.report import tables
from grpo.experiments.report.figures import FIGURE_FILES, MOST_SOURCES, save_figures, save_pdfs
from grpo.experiments.report.method import method_paragraph
from grpo.experiments.report.paper import PAPER_FILES, WRITTEN_BY, without_paths, write_paper_files
from grpo.experiments.report.study import MANIFEST, Arm, Run, Study, read_study
from grpo.experiments.report.summary import PHASES, summarise
from grpo.runs.files import write_text
from grpo.runs.terminal import printable, say

GENERATOR_TAG = b'<meta name="generator" content="grpo">'
DATA_FILES = ("summary.json", "summary.csv", "runs.csv", "curves.csv", "controls.csv")
SHOWN = 3  # of the best completions, and of the worst
LONGEST = 3000  # characters of a text
# What the page says of a sample that did not finish.
ENDINGS = {
    "length": "cut at the token limit",
    "max_turns": "stopped at the turn limit",
    "max_context": "stopped at the context limit",
    "failed": "the environment failed",
}


def run_report(paths: Sequence[Path], out: Path | None) -> list[str]:
    in_place = out is None and len(paths) == 1 and (paths[0] / MANIFEST).is_file()
    page = out or (paths[0] if in_place else Path()) / "report.html"
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"--out must name an .html file: {page}")
    with public_errors():
        study, folder = read_study(paths), page.parent if in_place else page.with_name(f"{page.stem}-files")
        check_replaceable(page, folder, "Name another place with --out.")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {folder}: {error.strerror}. Name another place with --out.") from error
        return write_report(study, page, folder)


def check_replaceable(page: Path, folder: Path, fix: str) -> None:
    """Only an earlier report's files are overwritten. Its summary.json is written first, and vouches for the others.

    The files for a paper must say so themselves, as users make their own under these names beside a report.
    """
    summary = folder / "summary.json"
    foreign = [page] if page.exists() and GENERATOR_TAG not in page.read_bytes() else []
    figures = [path for path in folder.glob("figures/*") if FIGURE_FILES.fullmatch(path.name)]
    for_paper = [*(folder / name for name in PAPER_FILES), *(path for path in figures if path.suffix == ".pdf")]
    foreign += [p for p in for_paper if p.exists() and not (p.is_file() and WRITTEN_BY.encode() in p.read_bytes())]
    if not (summary.is_file() and all(key in summary.read_bytes() for key in (b'"format_version"', b'"arms"'))):
        foreign += [path for name in DATA_FILES if (path := folder / name).exists()]
        foreign += [path for path in figures if path not in for_paper]
    if foreign := [path for path in foreign if path.stat().st_size]:
        raise InputError(f"{foreign[0]} is not a report of grpo's, so it is not overwritten. {fix}")


def write_report(study: Study, page: Path, folder: Path) -> list[str]:
    """`folder` gets the figures and the numbers. Returns the table for the terminal."""
    summary = summarise(study)
    write_text(folder / "summary.json", json.dumps(asdict(summary), indent=2, default=str) + "\n")
    tables.write_csv_files(study, summary, folder)
    public = without_paths(study)
    public_summary, method = summarise(public), method_paragraph(public)
    write_paper_files(public_summary, method, folder)
    save_pdfs(public, public_summary.frontier, folder / "figures")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible)
    html = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        summary=summary,
        tables=tables,
        method=method,
        only_supervised=all(arm.is_supervised for arm in study.arms),
        figures=save_figures(study, summary.frontier, folder / "figures"),
        embedded=_embedded,
        most_sources=MOST_SOURCES,
        phases=PHASES,
        completions={arm.name: found for arm in study.arms if (found := pick_completions(arm))},
        machines=sorted({_machine(run) for run in study.runs if run.facts}),
    )
    write_text(page, html)
    say(f"The report is in {page.absolute()}, and its figures and numbers are in {folder.absolute()}")
    return tables.for_terminal(summary)


def _embedded(svg: Path) -> str:
    """A data URL for an <img>, inside which an SVG can run no script and fetch nothing."""
    return "data:image/svg+xml;base64," + base64.b64encode(svg.read_bytes()).decode()


def _visible(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # the template's own markup is a subclass of str


def _machine(run: Run) -> str:
    hardware, versions = run.facts["hardware"], run.facts["versions"]
    devices = (
        ", ".join(sorted(set(hardware["gpus"]))) or f"{hardware['cores']} CPU threads ({hardware['cpu_instructions']})"
    )
    packages = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{hardware['system']}, {devices}, {run.facts['engine']} in {run.facts['dtype']}. {packages}."


@dataclass(frozen=True)
class Completion:
    source: str
    prompt_id: int  # the same for all samples of a prompt
    prompt: str
    answer: str | None
    text: str
    reward: float | None
    rewards: dict[str, float | None]
    ending: str | None  # None if it finished
    turns: list[tuple[str, str]]  # an episode's messages after its opening, each with its role


@dataclass
class Examples:
    """The completions that are shown for one evaluation set, or one training source."""

    after: Completion
    before: Completion | None = None
    best: list[Completion] = field(default_factory=list)
    worst: list[Completion] = field(default_factory=list)


@dataclass(frozen=True)
class ArmCompletions:
    seed: int
    held_out: bool
    blind: bool  # the samples' reward is a control's
    first_step: int
    last_step: int
    by_source: dict[str, Examples]
    warmed_up: bool  # before step 0


def pick_completions(arm: Arm) -> ArmCompletions | None:
    """Picks the examples from the arm's first run that has logged anything."""
    run = next((run for run in arm.counted + arm.runs if run.metrics or run.evaluations), None)
    if run is None or (run.is_supervised and not run.evaluations):
        return None
    held_out = bool(run.evaluations)
    kind, rows = ("eval", run.evaluations) if held_out else ("step", run.metrics)
    files = {row["step"]: run.folder / "samples" / f"{kind}-{row['step']:06}.jsonl" for row in rows}
    # With logging.samples_every, only some training steps have a file.
    steps = [step for step, path in files.items() if held_out or path.is_file()] or list(files)
    first, last = steps[0], steps[-1]
    picks = _pick(files[first] if first != last else None, files[last])
    blind = bool(run.control) and not held_out
    return ArmCompletions(run.seed, held_out, blind, first, last, picks, bool(run.before_warm_up))


def _pick(early: Path | None, late: Path) -> dict[str, Examples]:
    """Before and after are the first samples of the first prompt that both files have, so no result decides it."""
    early_prompts = {sample.prompt_id for sample in _read_samples(early)}
    picks: dict[str, Examples] = {}
    for sample in _read_samples(late):
        own = picks.setdefault(sample.source, Examples(sample))
        if own.after.prompt_id not in early_prompts and sample.prompt_id in early_prompts:
            own.after = sample
        if sample.reward is not None:
            own.best, own.worst = _top([*own.best, sample], sign=1), _top([*own.worst, sample], sign=-1)
    for sample in _read_samples(early):
        if (wanted := picks.get(sample.source)) and not wanted.before:
            in_both_steps = wanted.after.prompt_id in early_prompts  # two training steps seldom share a prompt
            wanted.before = sample if not in_both_steps or sample.prompt_id == wanted.after.prompt_id else None
    return picks


def _top(samples: list[Completion], sign: int) -> list[Completion]:
    """The best samples, or with a sign of -1 the worst. A prompt appears once, and a tie goes to the earlier."""
    by_prompt: dict[int, Completion] = {}
    for sample in sorted(samples, key=lambda sample: -sign * (sample.reward or 0)):
        by_prompt.setdefault(sample.prompt_id, sample)
    return list(by_prompt.values())[:SHOWN]


def _read_samples(path: Path | None) -> Iterator[Completion]:
    """Reads line by line, as the file can be large.

    It may have been removed to save space, or cut short. The page says so if nothing is left.
    """
    if path is None or not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                found = _completion(row := json.loads(line))
                yield _with_calls(found, row["calls"]) if row.get("calls") else found
            except (ValueError, KeyError, TypeError, AttributeError):
                continue


def _completion(row: dict[str, Any]) -> Completion:
    prompt, answer = row["prompt"], row.get("answer")
    prompt = _chat_text(prompt) if isinstance(prompt, list) else prompt
    messages, opening = row.get("messages") or [], row.get("opening_messages", 0)
    return Completion(
        source=row["source"],
        prompt_id=hash((row["source"], row["row"], prompt)),
        prompt=_shortened(_chat_text(messages[:opening]) or prompt),  # an environment may have added to it
        answer=None if answer is None else _shortened(str(answer)),
        text=_shortened(row["completion"]),
        reward=_number(row["reward"]),
        rewards={label: _number(value) for label, value in row.get("rewards", {}).items()},
        ending=ENDINGS.get(row["finish_reason"]),
        turns=[(_speaker(message), _shortened(_message_text(message))) for message in messages[opening:]],
    )


def _with_calls(completion: Completion, calls: list[dict[str, Any]]) -> Completion:
    """An agent's episode is shown call by call, each with what is new in it, and then what the agent returned."""
    turns: list[tuple[str, str]] = []
    for number, call in enumerate(calls, start=1):
        after = "" if call["extends"] in (None, number - 2) else f", after call {call['extends'] + 1}"
        after = ", a new chat" if call["extends"] is None and number > 1 else after
        shown = call["messages"][-1:] if number == 1 else call["messages"]
        turns += [(f"call {number}{after}: {_speaker(each)}", _shortened(_message_text(each))) for each in shown]
    prompt = _shortened(_chat_text(calls[0]["messages"][:-1]))
    return replace(completion, prompt=prompt, turns=[*turns, ("completion", completion.text)])


def _chat_text(messages: list[dict[str, Any]]) -> str:
    return "\n".join(f"{_speaker(message)}: {_message_text(message)}" for message in messages)


def _speaker(message: dict[str, Any]) -> str:
    role, name = str(message.get("role")), message.get("name")
    return f"{role} {str(name)[:80]}" if role == "tool" and name else role


def _message_text(message: dict[str, Any]) -> str:
    functions = (call.get("function", call) for call in message.get("tool_calls") or [])
    calls = (f"→ {f.get('name')}({json.dumps(f.get('arguments'), ensure_ascii=False)})" for f in functions)
    return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _shortened(text: str) -> str:
    half, cut = LONGEST // 2, len(text) - LONGEST
    return text if cut <= 0 else f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"
