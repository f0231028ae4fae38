"""What a launch puts in the bucket before its Jobs start."""

import io
import json
import zipfile
from pathlib import Path

from ... import runfolder
from ..services import PACKAGE
from .specs import Launch, accelerate_config, requirements

HERE = Path(__file__).parent


def code_zip() -> bytes:
    """This very package, under the name it is running as. Only its Python files: a folder may also hold secrets."""
    root, buffer = HERE.parents[1], io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(root.rglob("*.py")):
            archive.writestr(Path(*PACKAGE.split("."), path.relative_to(root)).as_posix(), path.read_bytes())
    return buffer.getvalue()


def code_files(launch: Launch) -> dict[str, Path | bytes]:
    """Each launch has its own folder, so a later one never changes code under running Jobs."""
    files: dict[str, Path | bytes] = {
        "code.zip": code_zip(),
        "watchdog.py": HERE / "watchdog.py",
        "requirements.txt": requirements(launch.recipe).encode(),
        "accelerate.json": json.dumps(accelerate_config(launch.recipe), indent=2).encode(),
    }
    return {f"{launch.code_path}/{name}": content for name, content in files.items()}


def input_files(launch: Launch, out: Path) -> dict[str, Path | bytes]:
    """The problems, a reward of the user's own, and the model if it is a folder here."""
    files = {name: out / name for name in (runfolder.PROBLEMS, runfolder.REWARD) if (out / name).exists()}
    if (model := Path(launch.recipe.model_source)).is_absolute():
        own = [path for path in model.iterdir() if path.is_file() and not path.name.startswith(".")]
        files |= {f"{runfolder.MODEL}/{path.name}": path for path in own}
    return {f"{launch.run_path}/{name}": path for name, path in files.items()}
