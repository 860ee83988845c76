"""`python -m grpo` is the `grpo` command."""

from grpo.cli import app

app(prog_name="grpo")
