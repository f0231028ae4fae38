"""Carries a run between its folder on this machine and its folder in a bucket.

The folder here is the run. The bucket's is where Jobs work on it, and may be deleted at any time.
"""

import json
import re
import shutil
from pathlib import Path

from ..errors import InputError
from ..keys import BUILT_IN, Recipe
from ..runfolder import RunFolder, names, seals
from ..runfolder.files import files_in, move
from ..runfolder.names import BEST, FINAL, MANIFEST, RUN
from ..task.lengths import Say
from . import inputs, resume
from .jobs.storage import Bucket, run_path

INCOMING = ".incoming"


def decide(bucket: Bucket, recipe: Recipe, run: RunFolder, say: Say) -> resume.Decision:
    """`resume.decide`, once the run's folder has all that its Jobs have done. If nothing is left, that is recorded."""
    is_in_the_bucket = fetch(bucket, run.id, run)
    decision = resume.decide(recipe, run, say)
    if decision.next is resume.Next.NOTHING:
        resume.record(decision, run)
        if is_in_the_bucket:
            send_settings(bucket, run)
    return decision


def fetch(bucket: Bucket, run_id: str, run: RunFolder, every_checkpoint: bool = False) -> bool:
    """Bring home the records, inputs, adapters and last checkpoint. False if the bucket has no such run."""
    folder = run_path(run_id)
    if not (about := bucket.read_json(f"{folder}/{RUN}")):
        return False
    if run.exists:
        _check_same_run(about, run, f"{bucket.id}/{folder}")
        if len(about["attempts"]) < len(run.about["attempts"]):  # an old copy, with nothing to add
            return True
    incoming = RunFolder(run.path / INCOMING / run_id)
    shutil.rmtree(incoming.path.parent, ignore_errors=True)
    try:
        wanted = _worth_fetching(bucket, folder, about, run, every_checkpoint)
        landed = bucket.sizes([f"{folder}/{name}" for name in wanted])
        bucket.download({path: incoming.path / path.removeprefix(f"{folder}/") for path in landed})
        _take(incoming, run)
    finally:
        shutil.rmtree(incoming.path.parent, ignore_errors=True)
    return True


def send(bucket: Bucket, run: RunFolder) -> None:
    """Give the bucket all that a Job needs to train on, where it lacks that. Only the kit's own files go."""
    folder = run_path(run.id)
    files = _inputs(run)
    for pattern in names.RECORDS:
        files |= {file.relative_to(run.path).as_posix(): file for file in run.path.glob(pattern)}
    adapters = [run.last_checkpoint, run.path / BEST, run.path / FINAL, *run.path.glob("ended-at-*/*")]
    for adapter in filter(None, adapters):
        sealed = [file for name, file in seals.sealed_files(adapter).items() if name != names.CARD]
        files |= {file.relative_to(run.path).as_posix(): file for file in sealed}

    files = {f"{folder}/{name}": file for name, file in files.items()}
    there = bucket.sizes(list(files))
    if lacking := {path: file for path, file in files.items() if there.get(path) != file.stat().st_size}:
        bucket.upload(lacking)
    send_settings(bucket, run)  # last, since it is what says that the rest is there


def send_settings(bucket: Bucket, run: RunFolder) -> None:
    bucket.upload({f"{run_path(run.id)}/{RUN}": json.dumps(run.about, indent=2).encode()})


def is_there(bucket: Bucket, run_id: str) -> bool:
    return bool(bucket.sizes([f"{run_path(run_id)}/{RUN}"]))


def runs_named(bucket: Bucket, name: str | Path) -> set[str]:
    """The ids in the bucket that go by this name."""
    paths = bucket.starting_with(run_path(names.stem_of(name)))
    ids = {path.split("/")[1] for path in paths}
    return {run_id for run_id in ids if names.is_named(run_id, name)}


def _inputs(run: RunFolder) -> dict[str, Path]:
    """The run's copies, and a model that it has no copy of but which a Job cannot fetch, such as a toy."""
    return inputs.model_files(run.recipe) | {name: run.path / name for name in run.copies}


def _check_same_run(theirs: dict, run: RunFolder, where: str) -> None:
    ours = run.about
    both_have_ids = "id" in theirs and "id" in json.loads((run.path / RUN).read_text())
    shared_inputs = ours["inputs"].keys() & theirs.get("inputs", {}).keys()
    their_starts, our_starts = ([attempt["started"] for attempt in about["attempts"]] for about in (theirs, ours))
    is_another = (
        (both_have_ids and theirs["id"] != ours["id"])
        or resume.changed_settings(Recipe(**ours["recipe"]), Recipe(**theirs["recipe"]))
        or any(ours["inputs"][name] != theirs["inputs"][name] for name in shared_inputs)
        or any(their != our for their, our in zip(their_starts, our_starts, strict=False))
    )
    if is_another:
        cure = "Download that into a new folder. If it is a copy of this run, then delete it from the bucket."
        raise InputError(f"{run} holds another run than {where} does. {cure}")


def _worth_fetching(bucket: Bucket, folder: str, about: dict, run: RunFolder, every_checkpoint: bool) -> set[str]:
    """A listing may be behind, so what is known to belong to a run is also asked for by name."""
    listed = {name for name in bucket.files(folder) if not name.startswith((".", "/")) and ".." not in Path(name).parts}
    steps = {int(found[1]) for name in listed if (found := re.match(r"checkpoint-(\d+)/", name))}
    steps |= {about["recipe"]["steps"], about.get("final_step", 0)}
    whole = (step for step in sorted(steps, reverse=True) if bucket.is_complete(f"{folder}/checkpoint-{step}"))
    checkpoints = [f"checkpoint-{step}" for step in (whole if every_checkpoint else [next(whole, 0)]) if step]

    wanted = {name for name in listed if not name.startswith("checkpoint-")} | {RUN, names.METRICS, names.EVAL}
    for part in (FINAL, BEST, *(name for name in checkpoints if not seals.is_complete(run.path / name))):
        manifest = bucket.read_json(f"{folder}/{part}/{MANIFEST}") or {}
        wanted |= {f"{part}/{name}" for name in [*manifest, names.DIGESTS, MANIFEST] if ".." not in Path(name).parts}
    has_the_model = about["recipe"]["model"] in BUILT_IN or (run.path / names.MODEL).is_dir()
    return {name for name in wanted if not (has_the_model and name.startswith(f"{names.MODEL}/"))}


def _take(incoming: RunFolder, run: RunFolder) -> None:
    """Records and newer adapters replace ours. Any other file is taken only where the run has none."""
    about, has_ended_since = incoming.about, False
    if run.exists:
        about |= {key: run.about[key] for key in ("inputs", "problem_sets", "code")}
        has_ended_since = incoming.final_step > run.final_step
    else:
        move(incoming.path / RUN, run.path / RUN)
        run.update(**about)
        shutil.copyfile(run.path / RUN, incoming.path / RUN)
    if final_step := max(run.final_step, incoming.final_step):
        about["final_step"] = final_step

    for pattern in names.RECORDS:
        for record in sorted(incoming.path.glob(pattern)):
            move(record, run.path / record.relative_to(incoming.path))
    for checkpoint in seals.checkpoints(incoming.path):
        run.set_aside(run.path / checkpoint.name)
        move(checkpoint, run.path / checkpoint.name)
    if seals.is_complete(incoming.path / BEST) and not run.holds(BEST, incoming.path / BEST):
        run.put_best(incoming.path / BEST)
    elif has_ended_since and not (incoming.path / BEST).exists():  # ours is of steps that the Job forgot
        run.drop_best()
    if incoming.has_final and (has_ended_since or not run.has_final):
        run.put_final(incoming.path / FINAL, about)
    elif not has_ended_since or not run.has_final:
        run.update(**about)
    for name, file in files_in(incoming.path).items():
        if name.partition("/")[0] not in (FINAL, BEST) and not (run.path / name).exists():
            move(file, run.path / name)
    if run.is_finished:  # the bucket may hold an attempt to go further, which was given up
        run.rewind(run.final_step)
