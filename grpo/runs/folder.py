"""Writing a run folder. docs/runs.md describes the format."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpo.config.schema import Config
from grpo.config.yaml_text import dump_yaml
from grpo.errors import InputError

if TYPE_CHECKING:
    from grpo.rollouts import Group

FORMAT_VERSION = 1


def check_output_dir(output_dir: str | None) -> None:
    """Refuses a folder that cannot be used, without creating it."""
    path = Path(output_dir or "runs").absolute()
    if output_dir and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"output_dir: {path} is in use, and a run is never overwritten. Choose another.")
    nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"output_dir: cannot write in {nearest}: {error.strerror}. Choose another.") from error


class RunFolder:
    def __init__(self, config: Config, facts: Mapping[str, Any]) -> None:
        self.path = Path(config.output_dir) if config.output_dir else _new_folder()
        self.logs = self.path / "logs"
        try:
            self.logs.mkdir(parents=True)  # of two runs that race for a folder, only one gets past this
        except FileExistsError:
            raise InputError(f"output_dir: another run has just taken {self.path}. Choose another.") from None
        (self.path / "samples").mkdir()
        settings = config.model_dump(exclude={"output_dir"})
        (self.path / "config.yaml").write_text(dump_yaml(settings), encoding="utf-8")
        self._facts: dict[str, Any] = {"format_version": FORMAT_VERSION, **facts}
        self.update(status="running", started=_now())

    def update(self, **facts: Any) -> None:
        self._facts |= facts
        partial = self.path / "run.json.partial"
        partial.write_text(json.dumps(self._facts, indent=2) + "\n")
        partial.replace(self.path / "run.json")

    @contextlib.contextmanager
    def recording_outcome(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.update(status="interrupted", ended=_now())
            raise
        except BaseException as error:
            self.update(status="failed", ended=_now(), error=str(error))
            raise
        self.update(status="finished", ended=_now())

    def log_step(
        self, step: int, metrics: Mapping[str, Any], groups: Sequence["Group"], replaced: Sequence["Group"]
    ) -> None:
        rows = _sample_rows(groups, replaced=False) + _sample_rows(replaced, replaced=True)
        _append(self.path / "samples" / f"step-{step:06}.jsonl", rows)
        _append(self.path / "metrics.jsonl", [{"step": step, **metrics}])

    def log_evaluation(self, step: int, metrics: Mapping[str, Any], groups: Sequence["Group"]) -> None:
        _append(self.path / "samples" / f"eval-{step:06}.jsonl", _sample_rows(groups))
        _append(self.path / "eval.jsonl", [{"step": step, **metrics}])

    def save_model(self, write: Callable[[Path], None]) -> Path:
        return _save_whole(self.path / "model", write)

    def save_checkpoint(self, step: int, keep: int, write: Callable[[Path], None]) -> None:
        checkpoints = self.path / "checkpoints"
        _save_whole(checkpoints / f"step-{step:06}", lambda folder: write(folder / "model"))
        saved = sorted(checkpoints.glob("step-*"), key=lambda path: (len(path.name), path.name))
        for old in saved[:-keep]:
            shutil.rmtree(old)


def _sample_rows(groups: Sequence["Group"], **more: Any) -> list[dict[str, Any]]:
    return [
        {
            "source": group.source,
            "row": group.prompt.problem.number,
            "prompt": group.prompt.problem.content,
            "answer": group.prompt.problem.answer,
            "completion": rollout.text,
            "reward": rollout.score.total,
            "rewards": rollout.score.parts | rollout.score.extras,
            "failures": rollout.score.failures,
            "length": len(rollout.sample.token_ids),
            "finish_reason": rollout.sample.finish_reason,
            "weights_version": rollout.sample.weights_version,
            **more,
            "completion_ids": rollout.sample.token_ids,
        }
        for group in groups
        for rollout in group.rollouts
    ]


def _save_whole(target: Path, write: Callable[[Path], None]) -> Path:
    """A folder has its name only once it is complete."""
    partial = target.with_name(f".{target.name}.partial")
    partial.mkdir(parents=True)
    write(partial)
    return partial.rename(target)


def _append(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    # ASCII only: a completion may hold U+2028, which some readers take for the end of a line.
    with path.open("a") as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def _new_folder() -> Path:
    stem = f"{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count():
        path = Path(os.path.abspath("runs"), f"{stem}-{attempt}" if attempt else stem)
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
