"""Every Python name that the manual or a notebook shows can be imported. Those, and no others, are promised."""

import ast
import json
import pkgutil
import re

from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "lib/README.md", *ROOT.glob("docs/*.md")]
PAGES.remove(ROOT / "docs/changelog.md")  # it names what is gone
OURS = ("lorakit", "lorasync")


def shown_in_code(source):
    """What it imports from us, and the attributes that it takes from those names."""
    tree = ast.parse(re.sub(r"^\s*[%!].*", "", source, flags=re.MULTILINE))
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(OURS):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    taken = {f"{imported[n.value.id]}.{n.attr}" for n in attributes if getattr(n.value, "id", None) in imported}
    return set(imported.values()) | taken


def shown():
    names = set()
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        cells = [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"]
        names |= shown_in_code("\n".join("".join(cell["source"]) for cell in cells))
    for page in PAGES:
        text = page.read_text()
        names |= set(re.findall(r"(?:`|-m )(lora(?:kit|sync)(?:\.\w+)+)", text))
        names |= shown_in_code("\n".join(re.findall(r"^from lora.*", text, re.MULTILINE)))
    return names


def test_every_name_that_is_shown_is_there():
    names, missing = shown(), []
    for name in sorted(names):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            missing.append(name)
    assert missing == [] and len(names) > 80
