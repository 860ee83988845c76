"""`grpo report`: writing the page and the files beside it."""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from grpo.errors import InputError, public_errors
from grpo.experiments.report import tables
from grpo.experiments.report.completions import pick_completions, picture_url
from grpo.experiments.report.figures import FIGURE_FILES, MOST_SOURCES, save_figures, save_pdfs
from grpo.experiments.report.method import method_paragraph
from grpo.experiments.report.paper import PAPER_FILES, WRITTEN_BY, without_paths, write_paper_files
from grpo.experiments.report.study import MANIFEST, Run, Study, read_study
from grpo.experiments.report.summary import PHASES, summarise
from grpo.runs.files import write_text
from grpo.runs.terminal import printable, say

GENERATOR_TAG = b'<meta name="generator" content="grpo">'
DATA_FILES = ("summary.json", "summary.csv", "runs.csv", "curves.csv", "controls.csv")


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
        picture_url=picture_url,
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
