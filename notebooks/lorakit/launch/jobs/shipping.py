"""What a launch puts in the bucket before its Jobs start."""

import hashlib
import io
import json
import zipfile
from pathlib import Path

import lorakit
import lorasync
from lorasync.sync.courier import RECEIVER_FILE

from .specs import VLLM_IMAGE, Launch, accelerate_config, requirements

HERE = Path(__file__).parent
STANDALONE = ("watchdog.py", "probe.py", "vllm_parser.py")  # they run where nothing of ours is installed
_READ_IN_A_JOB = ("**/*.py", "presets.toml", "trl_fields.toml", "launch/jobs/hardware.toml", "task/card.md.jinja")


def code_zip() -> bytes:
    """The very code that is running. Only the files that a Job reads: a folder may also hold secrets."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for package in (lorakit, lorasync):
            root = Path(package.__path__[0])
            for path in sorted(path for pattern in _READ_IN_A_JOB for path in root.glob(pattern)):
                inside = path.relative_to(root)
                if inside.parts[0] == "build":  # pip leaves one after installing from the folder
                    continue
                name = Path(package.__name__, inside).as_posix()
                # With no date, so that the same code makes the same bytes.
                archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def receipt_path(launch: Launch) -> str:
    """Where `doctor` notes that it has passed for this code, these pins, this kernel and this image."""
    setting = f"{VLLM_IMAGE}\n{requirements(launch.recipe)}{launch.recipe.attention}"
    digest = hashlib.sha256(code_zip() + setting.encode())
    return f"doctor/{digest.hexdigest()[:16]}.json"


def code_files(launch: Launch) -> dict[str, Path | bytes]:
    """Each launch has its own folder, so a later one never changes code under running Jobs."""
    files: dict[str, Path | bytes] = {
        "code.zip": code_zip(),
        **{name: HERE / name for name in STANDALONE},
        "requirements.txt": requirements(launch.recipe).encode(),
        "accelerate.json": json.dumps(accelerate_config(launch.recipe), indent=2).encode(),
    }
    placed = {f"{launch.code_path}/{name}": content for name, content in files.items()}
    return placed | {f"{launch.receiver_path}/{RECEIVER_FILE.name}": RECEIVER_FILE}
