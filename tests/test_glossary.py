"""Notebook 00 promises that every term in bold is in the glossary."""

import re

import pytest

from support import ROOT
from support.notebooks import NOTEBOOKS, cells_of

ENTRIES = re.findall(r"^- \[(.*?)\]\(", (ROOT / "docs/glossary.md").read_text(), re.MULTILINE)


def plain(term):
    return re.sub(r"[-\s]+", " ", term.replace("`", "")).lower()


def bold_terms(name):
    """Bold text that ends in punctuation is a label or a sentence."""
    text = "\n".join(cell.source for cell in cells_of(name) if cell.cell_type == "markdown")
    text = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return {plain(bold) for bold in re.findall(r"\*\*(.+?)\*\*", text, re.DOTALL) if bold[-1] not in ".:?"}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_every_bold_term_is_in_the_glossary(name):
    known = {plain(term) + ending for entry in ENTRIES for term in entry.split(", ") for ending in ("", "s")}
    assert bold_terms(name)
    assert bold_terms(name) - known == set()


def test_the_glossary_is_in_alphabetical_order():
    assert sorted(ENTRIES, key=plain) == ENTRIES
