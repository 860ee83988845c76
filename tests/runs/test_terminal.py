import pytest

from grpo.runs import terminal

pytestmark = pytest.mark.quick


def test_an_installed_package_names_its_own_copy_of_a_page(tmp_path, monkeypatch):
    message = "See docs/data.md. Not my/docs/data.md, nor docs/mine.md."
    assert terminal.with_docs_located(message) == message  # in a clone, where the pages are not in the package
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "data.md").touch()
    monkeypatch.setattr(terminal, "PACKAGE", tmp_path)
    assert terminal.with_docs_located(message) == message.replace("See ", f"See {tmp_path}/")
