"""`RunFolder`: the one owner of a run's files."""

import itertools
import json
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..keys import Copies, Recipe
from . import names, older, seals
from .files import as_lines, copy, digest, each_row, files_in, link_or_copy, move, write_json, write_text, writing
from .names import ADAPTER_FILES, BEST, FINAL, RUN, WEIGHTS


def read_run(folder: Path) -> dict[str, Any]:
    """A folder's run.json, as it was written."""
    try:
        about = json.loads((folder / RUN).read_text(encoding="utf-8"))
        version = about["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a run folder: its {RUN} cannot be read ({error}).") from None
    if version != names.FORMAT:
        cause = f"{folder} has format {version}, and this release reads format {names.FORMAT}."
        raise InputError(f"{cause} Upgrade lorasync.")
    if unknown := sorted(about.get("recipe", {}).keys() - Recipe.model_fields.keys()):
        raise InputError(f"{folder} has the recipe key {unknown[0]}, which this release lacks. Upgrade lorasync.")
    return about


def metrics_row(entry: Mapping[str, Any]) -> dict[str, Any]:
    """One entry of the trainer's log as a row of metrics.jsonl. JSON has no NaN."""
    numbers = {key: value if value is None or math.isfinite(value) else None for key, value in entry.items()}
    return {"step": entry["step"], **numbers}


class RunFolder:
    """A run on a disk or a mounted bucket. Whatever replaces or deletes a file of a run does it through this class.

        run = RunFolder(path)
        run.create(about, copies)           # the launcher, once
        run.rewind(step)                    # the trainer, as each attempt starts
        run.seal_checkpoint(step)           # the trainer, now and then
        run.keep_best(folder, step, card)   # the evaluator
        run.finish(card)                    # the trainer, last of all

    It deletes only what the kit wrote and nobody has changed since. Anything else that is in the way moves to
    `set-aside/`. When a finished run goes on, its adapters move to `ended-at-N/` as new ones take their place.
    """

    def __init__(self, path: str | Path, records: Path | None = None) -> None:
        self.path = Path(path)
        self.records = records or self.path  # where the live records are. On Jobs that is a local disk

    def __str__(self) -> str:
        return str(self.path)

    # What the run is

    @property
    def exists(self) -> bool:
        return (self.path / RUN).exists()

    @property
    def about(self) -> dict[str, Any]:
        """run.json, in this release's terms."""
        about = read_run(self.path)
        return about if "id" in about else older.upgraded(about, self.path)

    @property
    def id(self) -> str:
        return self.about["id"]

    @property
    def recipe(self) -> Recipe:
        """The run's recipe, which reads the run's own copies and never the files that they were made from."""
        about, folder = self.about, self.path.resolve()
        if outdated := [folder / name for name in about["inputs"] if older.has_old_imports(folder / name)]:
            self.update()  # first, since the old digests are of the old text
            for file in outdated:
                older.migrate_imports(file)

        files = {label: folder / name for label, name in about["code"].items()}
        files["dataset"] = folder / names.PROBLEMS
        if about["recipe"]["eval_dataset"]:
            files["eval_dataset"] = folder / names.EVAL_PROBLEMS
        for key, part in {"model": names.MODEL, "init_adapter": names.INIT}.items():
            if any(name.startswith(f"{part}/") for name in about["inputs"]):
                files[key] = folder / part
        recipe = Recipe(**about["recipe"])
        is_uploaded = recipe.backend == "jobs" and Path(recipe.model_source).is_absolute()  # a toy, for one
        if is_uploaded and (folder / names.MODEL).is_dir():
            files["model"] = folder / names.MODEL
        return recipe.with_copies(Copies(folder, files, about.get("model_revision")))

    @property
    def copies(self) -> dict[str, str]:
        """The digest of each copy of an input, by its path in the folder."""
        about = self.about
        verbatim = {name: value for name, value in about["inputs"].items() if name not in ("dataset", "eval_dataset")}
        return verbatim | about["problem_sets"]

    def check_copies(self) -> None:
        """Refuse a run whose own inputs are no longer those that it began with."""
        for name, recorded in self.copies.items():
            file = self.path / name
            may_be_a_cache = name.startswith(f"{names.CODE}/") and file.suffix != ".py"  # which a reward writes to
            if may_be_a_cache and file.exists():
                continue
            if not file.exists() or recorded not in (digest(file), *older.other_digests(file)):
                raise InputError(f"{file} is no longer what the run began with. Put it back, or start a new run.")

    # How far it has come

    @property
    def last_checkpoint(self) -> Path | None:
        return seals.last_checkpoint(self.path)

    @property
    def has_final(self) -> bool:
        """The folder appears whole, by rename. Whatever has changed in it since is the user's doing."""
        return all((self.path / FINAL / name).exists() for name in ADAPTER_FILES)

    @property
    def final_step(self) -> int:
        """Where the run last ended, or 0. `steps` may have been raised since."""
        about = read_run(self.path)
        return about.get("final_step", about["recipe"]["steps"] if self.has_final else 0)

    @property
    def is_finished(self) -> bool:
        return self.has_final and self.final_step == read_run(self.path)["recipe"]["steps"]

    @property
    def has_trained(self) -> bool:
        has_steps = any(each_row(self.records / names.METRICS, skip_broken=True))
        return has_steps or bool(self.last_checkpoint or self.final_step) or (self.path / FINAL).exists()

    @property
    def is_half_made(self) -> bool:
        return (self.path / names.STAGING).exists()

    # Changing it

    def create(self, about: dict[str, Any], copies: Mapping[str, Path]) -> None:
        """Start a run with a new id, perhaps in place of one that never trained. `copies` are by their new paths."""
        has_an_id = self.exists and "id" in read_run(self.path)  # an older run may not know what it wrote
        replaced = self.copies if has_an_id else {}
        staging = self.path / names.STAGING  # so that a full disk leaves nothing half done
        shutil.rmtree(staging, ignore_errors=True)
        with writing(self.path):
            for name, source in copies.items():
                is_large = name.startswith(f"{names.MODEL}/") and source.suffix in (".safetensors", ".bin")
                (link_or_copy if is_large else copy)(source, staging / name)
            write_json(staging / RUN, {"format": names.FORMAT, "id": names.new_id(self.path)} | about)

        if self.exists:
            self.rewind(0)
        self._remove_copies(replaced)
        for part in sorted({name.partition("/")[0] for name in copies}):
            self.set_aside(self.path / part)
            move(staging / part, self.path / part)
        move(staging / RUN, self.path / RUN)
        staging.rmdir()

    def update(self, **changes: Any) -> None:
        """Change fields of run.json."""
        write_json(self.path / RUN, self.about | changes)

    def rewind(self, step: int) -> None:
        """Forget all that came after this step, so that steps which are trained again are recorded once."""
        self._rewind_metrics(step)
        last_kept = step or -1  # a run that starts again is scored again at step 0
        for file in (self.records / names.ROLLOUTS, self.path / names.EVAL_ROLLOUTS, self.path / names.EVAL):
            if file.exists():
                _replace_rows(file, (row for row in each_row(file, skip_broken=True) if row["step"] <= last_kept))

        for snapshot in (self.path / names.SNAPSHOTS).glob("step-*"):
            if int(snapshot.name.split("-")[1]) > last_kept or not seals.is_complete(snapshot):
                shutil.rmtree(snapshot, ignore_errors=True)
        for checkpoint in seals.checkpoint_folders(self.path):
            if seals.step_of(checkpoint) > step and files_in(checkpoint):  # the trainer would write into it
                self.set_aside(checkpoint)

        best, best_then = self.path / BEST, self.path / names.ended_at(step) / BEST
        if best_then.exists():
            self._discard(best)
            move(best_then, best)
            _remove_if_empty(best_then.parent)
        elif not step or _step_of_best(best) > step:
            self.drop_best()

    def seal_checkpoint(self, step: int, keep: int = 0) -> None:
        """Mark the checkpoint as whole, and only then delete all but the last `keep`. With 0, all stay."""
        seals.seal(self.path / f"checkpoint-{step}")
        surplus = seals.checkpoints(self.path)[:-keep] if keep else []
        for checkpoint in filter(seals.is_untouched, surplus):
            shutil.rmtree(checkpoint, ignore_errors=True)  # a mount's hiccup must not end the run

    def keep_best(self, adapter: Path, step: int, card: str) -> None:
        """Make `best-adapter` from the adapter in this folder."""
        if not self.holds(BEST, adapter):
            self.put_best(self._staged(BEST, adapter, {names.CARD: card, names.STEP: str(step)}))

    def put_best(self, sealed: Path) -> None:
        self.drop_best()
        move(sealed, self.path / BEST)

    def drop_best(self) -> None:
        best, kept = self.path / BEST, self.path / names.ended_at(self.final_step) / BEST
        if self.final_step and best.exists() and not kept.exists():  # it is a finished run's result
            move(best, kept)
        else:
            self._discard(best)

    def finish(self, card: str) -> None:
        """Make `final-adapter` from the last step's checkpoint. The run counts as finished from then on."""
        steps = self.about["recipe"]["steps"]
        staged = self._staged(FINAL, self.path / f"checkpoint-{steps}", {names.CARD: card})
        self.put_final(staged, self.about | {"final_step": steps})
        shutil.rmtree(self.path / names.SNAPSHOTS, ignore_errors=True)

    def put_final(self, sealed: Path, about: dict[str, Any]) -> None:
        """In this order, a kill at any point leaves no adapter under a wrong step."""
        final, kept = self.path / FINAL, self.path / names.ended_at(self.final_step) / FINAL
        if self.has_final and not kept.exists():
            move(final, kept)
        else:
            self.set_aside(final)
        write_json(self.path / RUN, about)
        move(sealed, final)

    def holds(self, name: str, adapter: Path) -> bool:
        """Whether the run's folder of this name has the very weights of that adapter."""
        own = self.path / name / WEIGHTS
        return own.exists() and digest(own) == digest(adapter / WEIGHTS)

    def set_aside(self, path: Path) -> None:
        """Get a file or folder out of the way, if there is one, and keep it."""
        if not path.exists():
            return
        numbered = (self.path / names.SET_ASIDE / str(number) / path.name for number in itertools.count(1))
        move(path, next(place for place in numbered if not place.exists()))

    def _discard(self, sealed: Path) -> None:
        if not seals.is_untouched(sealed):
            self.set_aside(sealed)
        shutil.rmtree(sealed, ignore_errors=True)

    def _remove_copies(self, digests: Mapping[str, str]) -> None:
        for name, recorded in digests.items():
            file = self.path / name
            if file.exists() and digest(file) == recorded:
                file.unlink()
            for parent in Path(name).parents[:-1]:
                _remove_if_empty(self.path / parent)

    def _staged(self, name: str, adapter: Path, texts: dict[str, str]) -> Path:
        staged = self.path / f".{name}.tmp"
        shutil.rmtree(staged, ignore_errors=True)
        for file in ADAPTER_FILES:
            copy(adapter / file, staged / file)
        for file, text in texts.items():
            write_text(staged / file, text)
        seals.seal(staged)
        return staged

    def _rewind_metrics(self, step: int) -> None:
        """A checkpoint has its own history. The file may be behind that, if a Job was killed before uploading it."""
        file, state = self.records / names.METRICS, self.path / f"checkpoint-{step}" / "trainer_state.json"
        if state.exists():
            history = json.loads(state.read_text())["log_history"]
            _replace_rows(file, (metrics_row(entry) for entry in history if "loss" in entry))
        else:
            _replace_rows(file, (row for row in each_row(file, skip_broken=True) if row["step"] <= step))


def _step_of_best(best: Path) -> int:
    """0 if that is not known."""
    return int((best / names.STEP).read_text()) if (best / names.STEP).exists() else 0


def _replace_rows(file: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(file, as_lines(rows))


def _remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
