"""`grpo report`: writing the page, and the files beside it."""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from grpo.errors import InputError, public_errors
from grpo.experiments.report import tables
from grpo.experiments.report.completions import pick_completions
from grpo.experiments.report.figures import MOST_SOURCES, save_figures
from grpo.experiments.report.measures import PHASES
from grpo.experiments.report.study import MANIFEST, Run, Study, read_study
from grpo.experiments.report.summary import summarise
from grpo.runs.files import write_text
from grpo.runs.terminal import printable, say

GENERATOR_TAG = b'<meta name="generator" content="grpo">'


def run_report(paths: Sequence[Path], out: Path | None) -> list[str]:
    in_place = out is None and len(paths) == 1 and (paths[0] / MANIFEST).is_file()
    page = out or (paths[0] if in_place else Path()) / "report.html"
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"--out must name an .html file: {page}")
    with public_errors():
        if not out and page.exists() and GENERATOR_TAG not in page.read_bytes():
            raise InputError(f"{page} is not a report of grpo's, so it is not overwritten. Name another with --out.")
        study, folder = read_study(paths), page.parent if in_place else page.with_name(f"{page.stem}-files")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {folder}: {error.strerror}. Name another place with --out.") from error
        return write_report(study, page, folder)


def write_report(study: Study, page: Path, folder: Path) -> list[str]:
    """`folder` gets the figures and the numbers. Returns the table for the terminal."""
    summary = summarise(study)
    write_text(folder / "summary.json", json.dumps(asdict(summary), indent=2, default=str) + "\n")
    tables.write_csv_files(study, summary, folder)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible)
    html = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        summary=summary,
        tables=tables,
        figures=save_figures(study, folder / "figures"),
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
