import shutil

import pytest


@pytest.fixture(scope="session")
def visit(tmp_path_factory):
    """Opens a page in a new tab of one shared Chromium. See `browser`."""
    from tests.support.reports import browser

    if not (shutil.which("chromium") and shutil.which("bwrap")):
        pytest.skip("needs chromium and bwrap")
    with browser(tmp_path_factory.mktemp("chromium")) as visit:
        yield visit


@pytest.fixture
def no_notes(notes):
    yield
    assert not notes
