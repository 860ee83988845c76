"""The script that trackers.py starts. It copies a run's logs to one tracker as they grow, until its stdin closes."""

import contextlib
import hashlib
import itertools
import json
import math
import os
import select
import signal
import sys
import time
from pathlib import Path
from typing import Any

import yaml

POLL_SECONDS = 1
PREFIXES = {"metrics.jsonl": "", "eval.jsonl": "eval/"}
TABLE_EVERY = 25  # training steps between two tables of completions
TABLE_ROWS = 64
LONGEST_TEXT = 3000  # characters


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter  # torch's would import all of torch

        # Written anew from the logs, so a resume doubles no step.
        for path in (folder / "tensorboard").glob("events.out.tfevents.*"):
            path.unlink()
        self.writer = EventFileWriter(str(folder / "tensorboard"), flush_secs=10)

    def add(self, prefix: str, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        scalars = [{"tag": _encodable(prefix + name), "simple_value": value} for name, value in values.items()]
        self.writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": scalars}))

    def close(self, finished: bool) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # its crash reports, sent even when it is offline
        import wandb

        config = yaml.safe_load((folder / "config.yaml").read_bytes())  # which holds no secret
        given, facts = config["logging"], _facts(folder)
        self.run = wandb.init(
            project=given["project"] or os.environ.get("WANDB_PROJECT") or "grpo",
            group=given["group"],
            name=given["name"] or folder.name,
            id=hashlib.sha256(f"{folder} {facts['started']}".encode()).hexdigest()[:16],
            resume="allow",
            config=config,
            dir=folder,
            # W&B would otherwise record this script's output and code as the run's.
            settings=wandb.Settings(console="off", disable_git=True, save_code=False, x_disable_meta=True),
        )
        self.samples = folder / "samples"
        self.names: dict[str, str] = {}  # each metric's name in W&B
        # What was sent before a resume cannot be taken back, and is not sent again.
        self.sent = {prefix: self.run.summary.get(f"{prefix}step", -math.inf) for prefix in PREFIXES.values()}

    def add(self, prefix: str, step: int, values: dict[str, float]) -> None:
        named = {self.define(prefix, name): value for name, value in values.items()}
        if step > self.sent[prefix]:
            self.run.log(named | {f"{prefix}step": step} | self.completions(prefix, step))

    def define(self, prefix: str, name: str) -> str:
        """Returns the metric's name in W&B, which takes `*` for a wildcard and does not tell upper from lower case."""
        if (metric := prefix + name) not in self.names:
            wanted, taken = _encodable(metric).replace("*", "_"), {each.lower() for each in self.names.values()}
            choices = (wanted if number == 1 else f"{wanted}_{number}" for number in itertools.count(1))
            self.names[metric] = next(choice for choice in choices if choice.lower() not in taken)
            self.run.define_metric(self.names[metric], step_metric=f"{prefix}step")
        return self.names[metric]

    def completions(self, prefix: str, step: int) -> dict[str, Any]:
        """A table for each evaluation, for the first step, and for a later step now and then."""
        import wandb

        is_due = prefix or step == 1 or step % TABLE_EVERY == 0
        path = self.samples / f"{'eval' if prefix else 'step'}-{step:06}.jsonl"
        if not is_due or not (rows := table_rows(path, step)):
            return {}
        columns = list(dict.fromkeys(name for row in rows for name in row))
        return {f"{prefix}completions": wandb.Table(columns, [[row.get(name) for name in columns] for row in rows])}

    def close(self, finished: bool) -> None:
        self.run.finish(exit_code=int(not finished))


def table_rows(path: Path, step: int) -> list[dict[str, Any]]:
    """Picks samples evenly from the file, so that every evaluation shows the same prompts. It reads line by line."""
    rows = []
    with contextlib.suppress(OSError), path.open("rb") as file:  # it may have been removed to save space
        count = sum(1 for _ in file)
        chosen = {place * count // TABLE_ROWS for place in range(TABLE_ROWS)}
        file.seek(0)
        for line in (line for number, line in enumerate(file) if number in chosen):
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged line must not stop the metrics
                sample = json.loads(line)
                texts = {name: _text(sample[name]) for name in ("source", "prompt", "answer", "completion")}
                parts = {f"reward/{label}": value for label, value in sample["rewards"].items()}
                outcome = {"reward": sample["reward"], "finish_reason": sample["finish_reason"]}
                rows.append({"step": step} | texts | outcome | parts)
    return rows


def _text(value: Any) -> str | None:
    """A column of a table takes one type, and a prompt or an answer can be any JSON."""
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    half, cut = LONGEST_TEXT // 2, len(text) - LONGEST_TEXT
    text = text if cut <= 0 else f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"
    return _encodable(text)


def _encodable(text: str) -> str:
    """Both trackers refuse a lone surrogate, which can come from JSON or from a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _facts(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "run.json").read_bytes())


def follow(name: str, folder: Path) -> None:
    tracker = TensorBoard(folder) if name == "tensorboard" else WeightsAndBiases(folder)
    offsets, is_last = dict.fromkeys(PREFIXES, 0), False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
        for log, prefix in PREFIXES.items():
            with contextlib.suppress(FileNotFoundError), (folder / log).open("rb") as file:
                file.seek(offsets[log])
                for line in (line for line in file if line.endswith(b"\n")):
                    offsets[log], row = offsets[log] + len(line), json.loads(line)
                    tracker.add(
                        prefix, row.pop("step"), {key: value for key, value in row.items() if value is not None}
                    )
    tracker.close(_facts(folder)["status"] == "finished")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process, and the run is still saving
    follow(sys.argv[1], Path(sys.argv[2]))
