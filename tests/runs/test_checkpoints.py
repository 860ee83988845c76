import errno
import hashlib
import shutil
import subprocess
import threading

import pytest

from grpo import InputError
from grpo.runs.checkpoints import Checkpoints, RunState

pytestmark = pytest.mark.quick


def write(folder):
    (folder / "model").mkdir()
    (folder / "model" / "model.safetensors").write_bytes(b"weights" * 100)
    (folder / "optimizer.safetensors").write_bytes(b"moments" * 100)


@pytest.fixture
def saved(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (2, 4, 1_000_000):
        checkpoints.save(RunState(step, [3 * step], step), write)
    return checkpoints


def test_the_newest_is_found_and_sha256sum_agrees_with_its_sums(saved, notes):
    newest = saved.newest_intact()
    assert newest.state == RunState(1_000_000, [3_000_000], 1_000_000)
    assert not notes
    if shutil.which("sha256sum"):
        assert subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=newest.path).count(b"OK") == 3


def test_files_are_hashed_at_the_same_time_on_writing_and_on_reading(tmp_path, monkeypatch):
    all_three, real = threading.Barrier(3, timeout=20), hashlib.file_digest

    def digest_in_company(file, algorithm):
        all_three.wait()
        return real(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", digest_in_company)
    (checkpoints := Checkpoints(tmp_path)).save(RunState(1, [0], 1), write)
    path, names = checkpoints.newest_intact().path, ["model/model.safetensors", "optimizer.safetensors", "state.json"]
    expected = "".join(f"{hashlib.sha256((path / name).read_bytes()).hexdigest()}  {name}\n" for name in names)
    assert (path / "SHA256SUMS").read_text() == expected


def test_a_file_that_cannot_be_read_just_now_is_not_taken_for_damaged(saved, monkeypatch, notes):
    def fail(*_):
        raise OSError(errno.ESTALE, "stale handle")

    monkeypatch.setattr(hashlib, "file_digest", fail)
    with pytest.raises(InputError, match=r"stale handle.*Try again"):
        saved.newest_intact()
    assert not notes


@pytest.mark.parametrize("name", ["model/model.safetensors", "optimizer.safetensors", "state.json", "SHA256SUMS"])
@pytest.mark.parametrize("damage", ["missing", "empty", "half", "one line", "one bit"])
def test_a_damaged_one_is_reported_kept_and_passed_over(saved, name, damage, notes):
    file = saved.path(1_000_000) / name
    data = file.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    file.write_bytes(
        {"half": data[: len(data) // 2], "one line": data[:88][: len(data) - 1], "one bit": flipped}.get(damage, b"")
    )
    if damage == "missing":
        file.unlink()
    assert saved.newest_intact().state.step == 4
    assert "step-1000000 is damaged" in notes[0]
    saved.set_aside_after(4)
    assert sorted(path.name for path in saved.folder.iterdir()) == [
        "damaged-step-1000000",
        "step-000002",
        "step-000004",
    ]


def test_one_from_a_later_release_is_refused_and_not_taken_for_damaged(saved, monkeypatch, notes):
    with monkeypatch.context() as later:
        later.setattr("grpo.runs.checkpoints.FORMAT_VERSION", 99)
        saved.save(RunState(1_000_002, [0], 0), write)
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        saved.newest_intact()
    assert not notes


def test_a_save_that_fails_leaves_no_trace(saved):
    def fail(folder):
        write(folder)
        assert saved.steps() == [2, 4, 1_000_000]  # which is what a kill would leave
        raise OSError(errno.ENOSPC, "full")

    with pytest.raises(OSError, match="full"):
        saved.save(RunState(1_000_002, [0], 0), fail)
    assert len(list(saved.folder.iterdir())) == 3


def test_pruning_keeps_the_latest_and_the_best(saved):
    saved.prune(keep=1, also=[2])
    assert sorted(path.name for path in saved.folder.iterdir()) == ["step-000002", "step-1000000"]
