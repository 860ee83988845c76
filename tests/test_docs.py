import ast
import re

import pytest

from bin.config_reference import with_tables
from grpo.config.keys import all_keys, without_positions
from tests.support.runs import ROOT

pytestmark = pytest.mark.quick

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
SOURCES = [path for package in ("grpo", "rewards", "rollout_workers") for path in (ROOT / package).rglob("*.py")]


def test_the_config_reference_is_up_to_date():
    page = (ROOT / "docs" / "config.md").read_text()
    assert page == with_tables(page), "run: python bin/config_reference.py docs/config.md"
    assert "| None |" not in page


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_link_to_a_section_finds_it(page):
    links = re.findall(r"\]\(([\w./-]*)#([^)]+)\)", page.read_text())
    assert [(file, name) for file, name in links if name not in anchors(page.parent / file if file else page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_config_keys_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    sections = "|".join(key for key in all_keys() if "." not in key)
    keys = re.findall(rf"[` ]((?:{sections})(?:\.\w+)+)[`=]", text)
    files = (".jsonl", ".json", ".csv", ".parquet", ".arrow", ".xlsx", ".gz", ".py", ".log", ".png")
    keys = [without_positions(key.replace(".N.", ".")) for key in keys if not key.endswith(files)]
    mappings = ("rollout.engine_args.", "data.keep.", "data.train.keep.", "data.chat_template_kwargs.")
    assert [key for key in keys if key not in all_keys() and not key.startswith(mappings)] == []


def test_every_page_that_the_source_mentions_exists():
    others = [path for folder in ("configs", "examples") for path in (ROOT / folder).rglob("*.*")]
    files = SOURCES + [path for path in others if path.suffix in (".py", ".yaml", ".sh")]
    mentioned = {page for path in files for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text())}
    assert "docs/install.md" in mentioned
    assert [page for page in mentioned if not (ROOT / page).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name})" not in readme] == []


def test_troubleshooting_quotes_messages_that_the_source_has():
    """The page has an ellipsis or a number where a message has a value, so each piece between those is looked up."""
    nodes = (node for path in SOURCES for node in ast.walk(ast.parse(path.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    page = (ROOT / "docs" / "install.md").read_text().partition("## Troubleshooting\n")[2]
    quotes = re.findall(r"^> (.+)$", page, re.MULTILINE) + re.findall(r'"(.+?)"', page)
    pieces = [piece.strip() for quote in quotes for piece in re.split(r"…|\d+", quote)]
    assert pieces
    assert [piece for piece in pieces if piece not in texts] == []
