"""What programs that were written against an earlier release rely on."""

import logging

import pytest

import grpo

pytestmark = pytest.mark.quick


def test_notes_are_shown_to_a_program_whose_logging_config_disabled_our_logger(tmp_path, monkeypatch, notes):
    monkeypatch.setattr(logging.getLogger("grpo"), "disabled", True)  # as `dictConfig` does
    (tmp_path / "run" / "checkpoints" / "step-000001").mkdir(parents=True)
    with pytest.raises(grpo.InputError):
        grpo.export(tmp_path / "run", tmp_path / "out")
    assert "is damaged" in notes[0]
