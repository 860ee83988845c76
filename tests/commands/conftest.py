import contextlib

import pytest
from typer.testing import CliRunner

from grpo.cli import app


@pytest.fixture(scope="session")
def cli():
    """Runs a command that must succeed. It runs in this process, which has imported torch already."""

    def run(*arguments, cwd):
        with contextlib.chdir(cwd):
            done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return done

    return run
