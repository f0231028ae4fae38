"""Where this project's code lies, for the processes and Jobs that must import it too."""

import sys
from pathlib import Path


def own_packages() -> dict[str, Path]:
    """The folder of the kit, of `lorasync`, and of each copy of that which this process has imported, by name."""
    copies = [finder.lorasync_package for finder in sys.meta_path if hasattr(finder, "lorasync_package")]
    return {name: Path(sys.modules[name].__path__[0]) for name in ["lorakit", *copies] if name in sys.modules}


def uninstalled_roots() -> list[str]:
    """What a child process needs on its path to import those that pip knows nothing of."""
    roots = []
    for name, folder in own_packages().items():
        has_its_name = folder.name == name.rpartition(".")[2]  # `lib`, in an editable install, has not
        if name != "lorakit" and has_its_name and folder.parent.name != "site-packages":
            roots.append(str(folder.parents[name.count(".")]))
    return roots
