"""Where `grpo kl-lab` and `grpo kl-audit` may draw. Each overwrites only a picture of its own."""

from pathlib import Path

from grpo.errors import InputError

SUFFIXES = (".png", ".svg", ".pdf")


def title_of(tool: str) -> str:
    """For the metadata of the picture, by which it is known again."""
    return f"grpo kl-{tool}"


def check_figure(figure: Path, tool: str) -> None:
    if figure.suffix.lower() not in SUFFIXES or not figure.parent.is_dir() or figure.is_dir():
        raise InputError(f"--out must name a {' or '.join(SUFFIXES)} file in a folder that exists: {figure}")
    held = figure.read_bytes() if figure.exists() and figure.stem != f"kl-{tool}" else b""
    if held and title_of(tool).encode() not in held:
        raise InputError(f"{figure} is not the {tool}'s picture, so it is not overwritten. Name another with --out.")
