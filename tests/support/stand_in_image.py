"""The vLLM image as pip sees it: the metadata of every package, and none of their code.

`stored/vllm-image.json` is written by running this file with the Python of the image's environment.
docs/development.md says how to build that.
"""

import json
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

STORED = Path(__file__).parents[1] / "stored/vllm-image.json"


def make_image(folder):
    """A new environment in which the image's packages count as installed. Returns its Python."""
    venv.create(folder, with_pip=True)
    (site,) = folder.glob("lib/*/site-packages")
    for pin, needs in json.loads(STORED.read_text()).items():
        name, version = pin.split("==")
        if name in ("pip", "setuptools") and list(site.glob(f"{name}-*.dist-info")):
            continue
        info = site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Provides-Extra: {extra}" for extra in needs if extra]
        for extra, requirements in needs.items():
            marker = f'; extra == "{extra}"' if extra else ""
            lines += [f"Requires-Dist: {requirement}{marker}" for requirement in requirements]
        (info / "METADATA").write_text("\n".join(lines) + "\n")
        (info / "RECORD").write_text(f"{info.name}/METADATA,,\n{info.name}/RECORD,,\n")
    return folder / "bin/python3"


def describe_this_environment():
    """Each package's requirements here: its own, and those of the extras that another asks for."""
    installed = {canonicalize_name(found.name): found for found in metadata.distributions()}

    def needs(name, extra):
        listed = map(Requirement, installed[name].requires or [])
        return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]

    def unmarked(requirements):
        return {str(each).partition(";")[0].strip() for each in requirements}

    wanted = [(name, "") for name in sorted(installed)]
    described = {}
    for name, extra in wanted:  # which grows on the way
        for each in needs(name, extra):
            other = canonicalize_name(each.name)
            wanted += [(other, e) for e in sorted(each.extras) if other in installed and (other, e) not in wanted]
        always = unmarked(needs(name, "")) if extra else set()
        pin = f"{name}=={installed[name].version}"
        described.setdefault(pin, {})[extra] = sorted(unmarked(needs(name, extra)) - always)
    return described


if __name__ == "__main__":
    rows = [f"{json.dumps(pin)}: {json.dumps(needs)}" for pin, needs in describe_this_environment().items()]
    STORED.write_text("{\n" + ",\n".join(rows) + "\n}\n")
