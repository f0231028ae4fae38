"""Writes a merged model's folder: the base model's own files around new weights.

Saving the configuration and the tokenizer anew would put them in the installed transformers' terms.
Older releases and Ollama misread those, and fall back to defaults in silence.
"""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import GenerationConfig

from .. import runfolder
from ..errors import InputError

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER = "tokenizer_config.json"
CARD = "README.md"
LICENCES = ("LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "Notice*", "USE_POLICY*")
_TOKENIZER_FILES = (
    *(TOKENIZER, "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken"),
)
_COPIED = (GENERATION, "*processor_config.json", *_TOKENIZER_FILES, *LICENCES)


def base_folder(model: str | Path, revision: str | None) -> Path:
    """Where the base model's small files are, its card among them."""
    if Path(model).is_dir():
        return Path(model)
    wanted = [CONFIG, CARD, *_COPIED]
    return Path(snapshot_download(str(model), revision=revision, allow_patterns=wanted))


@contextlib.contextmanager
def replacing(out: Path, base: str | Path) -> Iterator[Path]:
    """An empty folder to write in, which then takes the place of `out`, whole or not at all."""
    out = out.expanduser().resolve()
    _refuse_to_overwrite(out, base)
    work = out.with_name(f".{out.name}.merging")
    new, old = work / "new", work / "old"
    with _held(work, out):
        for left_by_a_kill in (new, old):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        try:
            new.mkdir()
            with runfolder.writing(out):
                yield new
            runfolder.seal(new)
            _refuse_to_overwrite(out, base)  # a large model takes minutes, in which a file may have been added
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def write_model(policy: Any, base: Path, folder: Path) -> None:
    """The policy with its adapter added in. In float32: bfloat16 would round a small update away."""
    merged = policy.merge_and_unload()
    # A base's own sampling settings may be ones that transformers loads, but refuses to save.
    merged.generation_config = GenerationConfig.from_model_config(merged.config)
    merged.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # they are written for their owner alone
        shutil.copymode(folder / CONFIG, weights)

    copy_files(base, folder, _COPIED)
    config = _config_for(read_json(base / CONFIG), saved=read_json(folder / CONFIG))
    runfolder.write_json(folder / CONFIG, config)
    runfolder.write_json(folder / TOKENIZER, _in_older_terms(read_json(folder / TOKENIZER)))


def write_template(template: str | dict[str, str] | None, folder: Path) -> None:
    """In both places where it is looked for. A dictionary holds several templates, by name."""
    if not template:
        return
    if isinstance(template, str):
        runfolder.write_text(folder / "chat_template.jinja", template)
        entry: Any = template
    else:
        entry = [{"name": name, "template": text} for name, text in template.items()]
    runfolder.write_json(folder / TOKENIZER, read_json(folder / TOKENIZER) | {"chat_template": entry})


def copy_files(source: Path, folder: Path, patterns: tuple[str, ...]) -> None:
    for file in filter(Path.is_file, source.iterdir()):
        if any(fnmatchcase(file.name, pattern) for pattern in patterns):
            runfolder.copy(file, folder / file.name)


def read_json(file: Path) -> dict[str, Any]:
    """Empty, if there is no such file."""
    return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}


def _refuse_to_overwrite(out: Path, base: str | Path) -> None:
    if out == Path.cwd() or out.is_mount():
        raise InputError(f"The model's folder is replaced whole, and {out} is in use. Choose a new folder inside it.")
    holds_something = out.is_file() or (out.exists() and any(out.iterdir()))
    is_an_earlier_merge = (out / CONFIG).exists() and out != Path(base).resolve()
    if holds_something and not (is_an_earlier_merge and runfolder.is_untouched(out)):
        raise InputError(f"{out} already holds files, which the merged model would overwrite. Choose a new folder.")


@contextlib.contextmanager
def _held(work: Path, out: Path) -> Iterator[None]:
    work.mkdir(parents=True, exist_ok=True)
    handle = os.open(work, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another command is writing {out}. Wait for it, or choose another folder.") from None
        except OSError:  # a disk with no locks, such as some network mounts, can still take a model
            pass
        yield
    finally:
        os.close(handle)


def _config_for(base: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    # Of a model that also sees or hears, only the text part may have been loaded.
    describes_the_weights = base.get("model_type") == saved["model_type"] and "quantization_config" not in base
    config = _in_float32(base if describes_the_weights else saved)
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:  # the base itself was saved by transformers 5
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
    return config | {"torch_dtype": "float32"}


def _in_float32(config: dict[str, Any]) -> dict[str, Any]:
    """Otherwise transformers would load the weights in the base's precision."""
    parts = {key: _in_float32(part) for key, part in config.items() if key.endswith("_config") and type(part) is dict}
    types = dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, "float32")
    return config | parts | types


def _in_older_terms(settings: dict[str, Any]) -> dict[str, Any]:
    """Of a tokenizer that transformers 5 saved. That release reads the older names too."""
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings
