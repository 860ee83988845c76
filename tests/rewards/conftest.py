import pytest


@pytest.fixture
def own(tmp_path):
    """The entry for the reward `f` in a file with this source. It has one process, unless `workers` is given."""

    def entry(source, file="mine.py", **more):
        (tmp_path / file).write_text(source)
        return {"function": f"{tmp_path / file}:f", "workers": 1, **more}

    return entry
