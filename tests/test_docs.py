import json
import re

import pytest

from lorakit.launch import Recipe
from lorakit.runfolder import read_run
from support import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("data/*.md"), *ROOT.glob("notebooks/*.ipynb")]


def prose(page):
    if page.suffix != ".ipynb":
        return page.read_text()
    return "\n".join(
        "".join(c["source"]) for c in json.loads(page.read_text())["cells"] if c["cell_type"] == "markdown"
    )


def anchors(page):
    """A notebook's are JupyterLab's, and a page's are GitHub's."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    if page.suffix != ".ipynb":
        headings = [re.sub(r"[^\w -]", "", heading).lower() for heading in headings]
    return [heading.replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    text = prose(page)
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\(((?!https?:)[^)#\s]*)#([^)]+)\)", text):
        assert anchor in anchors(page.parent / target if target else page)


def test_every_recipe_key_is_documented():
    text = (ROOT / "docs/recipes.md").read_text()
    assert [key for key in Recipe.model_fields if f"`{key}`" not in text] == []


def test_a_stored_run_of_format_1_opens_with_its_recipe_unchanged():
    stored = read_run(ROOT / "tests/stored/format-1")["recipe"]
    assert stored.items() <= Recipe(**stored).model_dump().items()
