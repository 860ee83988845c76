import re

import pytest

from grpo.config.keys import all_keys, without_positions
from grpo.config.reference import with_tables
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_up_to_date():
    page = (ROOT / "docs" / "config.md").read_text()
    assert page == with_tables(page), "run: python -m grpo.config.reference docs/config.md"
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
