"""A run's logs: metrics.jsonl, eval.jsonl, pass_rates.jsonl and the files in samples/."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.errors import logger
from grpo.runs.files import flush, write_text
from grpo.runs.secrets import Secrets
from rollout_workers.image_files import decode

if TYPE_CHECKING:
    from grpo.data.pictures import Picture

Row = dict[str, Any]
Rows = list[Row]

NAMES = ("metrics.jsonl", "eval.jsonl", "pass_rates.jsonl")
PICTURES = "pictures"  # the key of a sample's images, and the folder in samples/ that has a small copy of each
THUMBNAIL = (384, 384)


class Logs:
    def __init__(self, folder: Path, secrets: Secrets) -> None:
        self.folder, self.secrets = folder, secrets
        self.metrics: Rows = []
        self.evaluations: Rows = []
        self.pass_rates: Rows = []  # each evaluation's, by prompt
        self._unflushed: set[Path] = set()

    def read(self, step: int) -> list[int]:
        """Reads the logs up to `step`, and changes no file. Returns the steps that are missing."""
        self.metrics, self.evaluations, self.pass_rates = (read_rows(self.folder / name, step) for name in NAMES)
        return sorted(set(range(1, step + 1)) - {row["step"] for row in self.metrics})

    def drop_after(self, step: int) -> None:
        """What a run logged after its last checkpoint is about to be logged again. It is moved to logs/."""
        for name, rows in zip(NAMES, (self.metrics, self.evaluations, self.pass_rates), strict=True):
            if (path := self.folder / name).exists():
                kept = dict.fromkeys(map(_line, rows))
                lines = [line + "\n" for line in path.read_text(errors="replace").splitlines()]
                if dropped := [line for line in lines if line not in kept]:
                    with (self.folder / "logs" / f"dropped-{name}").open("a") as file:
                        file.writelines(dropped)
                write_text(path, "".join(kept))
        for path in (self.folder / "samples").iterdir():
            if (named := re.fullmatch(r"(?:step|eval)-(\d+)\.jsonl", path.name)) and int(named[1]) > step:
                path.unlink()

    def add_step(self, step: int, metrics: Mapping[str, Any], samples: Iterable[Row]) -> None:
        self._write(f"samples/step-{step:06}.jsonl", "w", map(self._with_pictures, samples))
        row = {"step": step, **_finite(metrics)}
        self._write("metrics.jsonl", "a", [row])
        self.metrics.append(row)

    def rates_at(self, step: int) -> list[float | None]:
        return next((row["rates"] for row in reversed(self.pass_rates) if row["step"] == step), [])

    def add_evaluation(
        self, step: int, metrics: Mapping[str, Any], samples: Iterable[Row], rates: Sequence[float | None] = ()
    ) -> None:
        self._write(f"samples/eval-{step:06}.jsonl", "w", map(self._with_pictures, samples))
        if any(rate is not None for rate in rates) and list(rates) != self.rates_at(step):
            self.pass_rates.append({"step": step, "rates": list(rates)})
            self._write("pass_rates.jsonl", "a", self.pass_rates[-1:])
        row = {"step": step, **_finite(metrics)} | {"step": step}
        self._write("eval.jsonl", "a", [row])
        self.evaluations.append(row)

    def flush(self) -> None:
        """Puts the logs on disk. It is called before each checkpoint, which must never be ahead of them."""
        while self._unflushed:
            if (path := self._unflushed.pop()).exists():
                flush(path)

    def _with_pictures(self, row: Row) -> Row:
        """A row that is copied from another run has their names already."""
        if PICTURES not in row:
            return row
        return row | {PICTURES: [each if isinstance(each, str) else self._save(each) for each in row[PICTURES]]}

    def _save(self, picture: "Picture") -> str:
        if not (path := self.folder / "samples" / (name := f"{PICTURES}/{picture.digest}.jpg")).exists():
            path.parent.mkdir(exist_ok=True)
            (image := decode(picture.file)).thumbnail(THUMBNAIL)
            image.save(unfinished := path.with_suffix(".part"), "JPEG", quality=90)
            unfinished.replace(path)
        return name

    def _write(self, name: str, mode: str, rows: Iterable[Row]) -> None:
        """Without a row, no file is made."""
        lines = map(_line, rows)
        if first := next(lines, None):
            with (self.folder / name).open(mode) as file:
                file.writelines(chain([first], lines))
            self._unflushed.add(self.folder / name)


def key_in(source: str | None, key: str) -> str:
    """The name under which one source's metric is logged. None stands for all sources together."""
    return key if source is None else f"source/{source}/{'reward' if key == 'reward/mean' else key}"


def split_key(key: str) -> tuple[str | None, str]:
    """The reverse of `key_in`."""
    if not (found := re.fullmatch(r"source/([^/]*)/(.+)", key)):
        return None, key
    return found[1], "reward/mean" if found[2] == "reward" else found[2]


def _line(row: Mapping[str, Any]) -> str:
    # ASCII only: a completion may hold U+2028, which some readers take for the end of a line.
    return json.dumps(row, default=str) + "\n"


def _finite(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those are logged as null."""
    return {name: None if value is None or not math.isfinite(value) else value for name, value in metrics.items()}


def read_rows(path: Path, last_step: float) -> Rows:
    rows: Rows = []
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else [], start=1):
        try:
            if (row := json.loads(line))["step"] <= last_step:
                rows.append(row)
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):  # or else a kill has cut it short
                logger.warning(f"{path}, line {number} is damaged, and is left out.")
    return rows
