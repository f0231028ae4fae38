"""The manual is complete, and reads the same on GitHub and in JupyterLab."""

import json
import re

import pytest

from lorakit.keys import Is, keys_that
from lorakit.launch import Recipe
from lorakit.launch.arguments import parser
from lorakit.presets import PRESETS, for_a_real_model
from lorakit.runfolder import read_run
from support import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "lib/README.md", ROOT / "data/README.md"]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    """A page's or a notebook's Markdown, without its blocks of code."""
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def headings(page):
    return [heading.replace("`", "") for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)]


def lands_in_lab(anchor, page):
    """JupyterLab keeps a heading's case and punctuation, and wants them exactly."""
    return anchor in [heading.replace(" ", "-") for heading in headings(page)]


def lands_on_github(anchor, page):
    """GitHub drops a heading's punctuation, and takes a link in any case."""
    return anchor.lower() in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings(page)]


def links(page):
    """The file and the anchor, which may be empty, of each link within the project."""
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page))
    return [(page.parent / target if target else page, anchor) for target, anchor in found]


@each([*MANUAL, *NOTEBOOKS])
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        lands = lands_in_lab if target.suffix == ".ipynb" else lands_on_github
        assert not anchor or lands(anchor, target)


@each(MANUAL)
def test_section_links_also_land_in_jupyterlab(page):
    assert [anchor for target, anchor in links(page) if anchor and not lands_in_lab(anchor, target)] == []


@each(MANUAL)
def test_no_dollar_sign_can_start_a_formula(page):
    """JupyterLab and GitHub need different escapes, so prices are in words."""
    assert "$" not in re.sub(r"`[^`\n]*`", "", prose(page))


def test_the_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("lib/**/*.py"), *ROOT.glob("notebooks/**/*.py"), *ROOT.glob("notebooks/**/*.toml")]
    named = {name for source in sources for name in re.findall(r"docs/[\w-]+\.md", source.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_leads_to_every_page_and_notebook():
    assert {*MANUAL, *NOTEBOOKS} <= {target for target, _ in links(ROOT / "README.md")}


def missing_from(page, names):
    text = (ROOT / page).read_text()
    return [name for name in names if f"`{name}`" not in text]


def test_every_command_preset_and_key_is_documented():
    (commands,) = [action.choices for action in parser()._actions if action.choices]
    presets = PRESETS.keys() - {"run2", "run3", "run4"}  # "`run1` to `run5`"
    assert missing_from("docs/recipes.md", [*commands, *presets, *Recipe.model_fields]) == []
    assert missing_from("docs/run-folder.md", keys_that(Is.FREE)) == []


def test_each_key_has_its_own_row_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \| ([^|]+) \|", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE))
    in_prose = {"trl", "use_dora", "modules_to_save", "data_parallel_size"}
    assert Recipe.model_fields.keys() - rows.keys() == in_prose

    numbers = {
        key: field.default for key, field in Recipe.model_fields.items() if isinstance(field.default, int | float)
    }
    for key in numbers.keys() - in_prose - {"max_num_seqs"}:  # whose 0 means the engine's own
        assert json.loads(rows[key].removesuffix(" †")) == numbers[key], key

    real = [*for_a_real_model("cpu").items(), *for_a_real_model("cuda").items()]
    differing = {key for key, value in real if value != Recipe.model_fields[key].default}
    assert {key for key, default in rows.items() if default.endswith("†")} == differing


def test_troubleshooting_quotes_messages_that_the_code_has():
    sources = [*ROOT.glob("lib/**/*.py"), *ROOT.glob("notebooks/lorakit/**/*.py")]
    code = "\n".join(source.read_text() for source in sources)
    symptoms = re.findall(r"^\| (`[^|]+) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for symptom in symptoms for quote in re.findall(r"`([^`]+)`", symptom)]
    parts = [part for quote in quotes for part in quote.split(": ")]
    assert len(parts) > 15 and [part for part in parts if part not in code] == []


def test_every_stored_result_is_described():
    assert missing_from("data/README.md", [file.name for file in ROOT.glob("data/*/*.json")]) == []


def test_a_stored_run_of_format_1_opens_with_its_recipe_unchanged():
    stored = read_run(ROOT / "tests/stored/format-1")["recipe"]
    assert stored.items() <= Recipe(**stored).model_dump().items()
