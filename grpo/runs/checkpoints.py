"""A run's checkpoints: written atomically, verified before use, and pruned. docs/runs.md has the format."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from grpo.errors import InputError, logger
from grpo.runs.files import atomic_folder, free_name, remove_folder, remove_partial_files

FORMAT_VERSION = 1
STATE, SUMS = "state.json", "SHA256SUMS"
ADAPTER_FILE = "adapter_config.json"  # a model folder that has this file holds a LoRA adapter


@dataclass(frozen=True)
class CurriculumState:
    """Each list has an entry for each source. Which prompts are retired follows from the counts."""

    data_fingerprint: str  # the counts are by a prompt's index, so they hold for this data only
    skipped: list[int]  # how often a retired prompt was passed over
    passed: list[list[int]]  # for each prompt, how many of its latest samples passed
    scored: list[list[int]]  # and how many of them were scored


@dataclass(frozen=True)
class RunState:
    """The driver's part of a checkpoint. There is no random state: every seed is derived from the step."""

    step: int
    positions: list[int]  # the prompts taken from each source
    weights_version: int
    curriculum: CurriculumState | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: RunState


class DamageError(Exception):
    """A checkpoint's files are missing, or do not match their checksums."""


class Checkpoints:
    """The folder `checkpoints/` of one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def newest_intact(self) -> Checkpoint | None:
        for step in reversed(self.steps()):
            try:
                checkpoint = read_checkpoint(self.path(step))
                if checkpoint.state.step != step:
                    raise DamageError(f"it holds step {checkpoint.state.step}")
                return checkpoint
            except DamageError as damage:
                logger.warning(f"the checkpoint {self.path(step)} is damaged, and is passed over: {damage}.")
        return None

    def set_aside_after(self, step: int) -> None:
        """Renames the checkpoints after `step`. They are damaged, but some of their files may still be of use."""
        for path in (self.path(later) for later in self.steps() if later > step):
            path.rename(free_name(path.with_name(f"damaged-{path.name}")))

    def save(self, state: RunState, write: Callable[[Path], None]) -> None:
        with atomic_folder(self.path(state.step)) as folder:
            write(folder)
            fields = {name: value for name, value in vars(state).items() if value is not None}
            (folder / STATE).write_text(json.dumps({"format_version": FORMAT_VERSION, **fields}, default=vars) + "\n")
            (folder / SUMS).write_text(_sums(folder), "utf-8")

    def prune(self, keep: int, also: Collection[int]) -> None:
        """Removes all but the newest `keep` checkpoints and those of the steps in `also`."""
        for step in self.steps()[:-keep]:
            if step not in also:
                _remove(self.path(step))

    def remove_all(self) -> None:
        for step in self.steps():
            _remove(self.path(step))
        remove_partial_files(self.folder)


def _remove(path: Path) -> None:
    """Removes the files that were saved there. Any others are the user's, and go into a folder beside it."""
    if not (path / SUMS).is_file():  # then there is no telling them apart
        path.rename(free_name(path.with_name(f"damaged-{path.name}")))
        return
    listed = {SUMS, *(line.partition("  ")[2] for line in (path / SUMS).read_text("utf-8", "replace").splitlines())}
    if others := [f for f in path.rglob("*") if not f.is_dir() and f.relative_to(path).as_posix() not in listed]:
        kept = free_name(path.with_name(f"left-from-{path.name}"))
        for file in others:
            (place := kept / file.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
            file.rename(place)
        logger.warning(f"{path} is removed. The files that were added to it are now in {kept.name}, beside it.")
    remove_folder(path)


def is_checkpoint(path: Path) -> bool:
    return (path / STATE).is_file() or (path / SUMS).is_file()


def find_checkpoint(source: Path) -> Checkpoint | None:
    """`source` is a checkpoint, or a run, which stands for its newest whole one. Raises DamageError for the first."""
    return read_checkpoint(source) if is_checkpoint(source) else Checkpoints(source / "checkpoints").newest_intact()


def read_checkpoint(path: Path) -> Checkpoint:
    """Verifies every checksum. Raises DamageError, or InputError if a later release wrote the checkpoint."""
    try:
        lines = [line.split("  ", 1) for line in (path / SUMS).read_text(encoding="utf-8").splitlines()]
        expected = {name: digest for digest, name in lines}
        # The list is sorted by name and state.json comes last, so a truncated list does not end with it.
        if list(expected)[-1:] != [STATE]:
            raise DamageError(f"{SUMS} is incomplete")
        found = _digests([path / name for name in expected if (path / name).is_file()])
        for name, digest in expected.items():
            if found.get(path / name) != digest:
                raise DamageError(f"{name} is missing, or is not as it was written")
        state = json.loads((path / STATE).read_bytes())
        if (version := state.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}, and this grpo reads {FORMAT_VERSION}. Upgrade it.")
        if "curriculum" in state:
            state["curriculum"] = CurriculumState(**state["curriculum"])
        return Checkpoint(path, RunState(**state))
    except InputError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{SUMS} or {STATE} cannot be read ({error})") from error
    except OSError as error:  # this may be temporary on a network disk, so it does not count as damage
        raise InputError(f"Cannot read {path}: {error}. Try again, or move it away to use the one before.") from error


def _sums(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return "".join(f"{digest}  {path.relative_to(folder).as_posix()}\n" for path, digest in _digests(files).items())


def _digests(files: Sequence[Path]) -> dict[Path, str]:
    """Threads are enough, as hashlib releases the GIL and the learner divides its tensors into files of 2 GiB."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(_digest, files), strict=True))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
