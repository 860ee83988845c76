import pytest


@pytest.fixture
def written(tmp_path):
    """Writes a user's file, and gives its path as a text."""

    def write(source, file="mine.py"):
        (tmp_path / file).write_text(source)
        return str(tmp_path / file)

    return write
