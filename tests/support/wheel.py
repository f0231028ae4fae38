"""The project as pip builds and installs it, far from the checkout."""

import shutil
import subprocess
import sys

from support import ROOT

PACKAGES = {"lorasync": "lib", "lorakit": "notebooks/lorakit"}
NOT_SOURCE = shutil.ignore_patterns("__pycache__", ".*", "ruff.toml", "build", "*.egg-info")


class Wheel:
    """A process that is given `env` imports both packages from `site`, and their dependencies from here."""

    def __init__(self, folder):
        source, self.site = folder / "source", folder / "site-packages"
        self.sources = set()
        for package, path in PACKAGES.items():
            root = shutil.copytree(ROOT / path, source / path, ignore=NOT_SOURCE)
            self.sources |= {f"{package}/{file.relative_to(root)}" for file in root.rglob("*") if file.is_file()}
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, source)
        pip = [sys.executable, "-m", "pip", "--quiet"]
        subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source], check=True)
        (self.file,) = folder.glob("*.whl")
        subprocess.run([*pip, "install", "--no-deps", "--target", self.site, self.file], check=True)
        self.env = {"PYTHONPATH": str(self.site)}
        self.command = [self.site / "bin/lorasync"]
