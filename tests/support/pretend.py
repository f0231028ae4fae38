"""`lorakit.launch.run` with nothing to wait for: the trainer only pretends, and a bucket is a plain folder.

All that decides about a run, or moves its files, is the real code.
"""

import contextlib
import json
import shutil
from types import SimpleNamespace

from lorakit import runfolder
from lorakit.launch import local, on_jobs
from lorakit.launch.jobs import shipping
from lorakit.launch.jobs.storage import Bucket, run_path
from lorakit.launch.prepare import begin_attempt
from lorakit.runfolder import RunFolder, append_rows, write_json, write_text

WEIGHTS = "adapter_model.safetensors"


class Killed(BaseException):
    pass


def train(run, is_better=lambda step: True):
    """One attempt, with the calls that the real trainer makes. Weights are a text that says where they come from."""
    recipe, attempt = run.recipe, len(run.about["attempts"])
    done = runfolder.step_of(run.last_checkpoint)
    run.rewind(done)
    for step in range(done + 1, recipe.steps + 1):
        append_rows(run.path / "metrics.jsonl", [{"step": step, "loss": attempt}])
        for name in ("rollouts.jsonl", "eval.jsonl"):
            append_rows(run.path / name, [{"step": step}])
        snapshot = run.path / f".eval/step-{step}-attempt-{attempt}"
        _save_adapter(snapshot, f"step {step}, attempt {attempt}.")
        if is_better(step):
            run.keep_best(snapshot, step, "The best.")
        if step % recipe.checkpoint_every == 0 or step == recipe.steps:
            checkpoint = run.path / f"checkpoint-{step}"
            _save_adapter(checkpoint, f"step {step}, attempt {attempt}.")
            write_text(checkpoint / "README.md", "A checkpoint.")
            history = runfolder.read_rows(run.path / "metrics.jsonl")
            write_json(checkpoint / "trainer_state.json", {"log_history": history})
            run.seal_checkpoint(step, recipe.keep_checkpoints)
    run.finish("The last.")


def _save_adapter(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 1}))  # in place, as transformers writes
    (folder / WEIGHTS).write_text(weights)


class FolderBucket(Bucket):
    def __init__(self, root):
        self.root, self.id = root, "tester/lorasync"

    def create(self):
        self.root.mkdir(exist_ok=True)

    def sizes(self, paths):
        return {path: (self.root / path).stat().st_size for path in paths if (self.root / path).is_file()}

    def starting_with(self, prefix):
        paths = (file.relative_to(self.root).as_posix() for file in self.root.rglob("*") if file.is_file())
        return [path for path in paths if path.startswith(prefix)]

    def upload(self, files):
        for path, content in files.items():
            staged = self.root.with_name("upload")
            staged.write_bytes(content if isinstance(content, bytes) else content.read_bytes())
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            staged.replace(self.root / path)

    def download(self, files):
        for path, file in files.items():
            runfolder.copy(self.root / path, file)

    def clean(self):
        shutil.rmtree(self.root, ignore_errors=True)


def install(monkeypatch, folder, train=train):
    """Returns the bucket. A Job that is killed ends alone, and the launcher goes on."""
    bucket = FolderBucket(folder / "bucket")

    @contextlib.contextmanager
    def start_processes(recipe, folders, *_):
        train(RunFolder(folders.out))
        yield type("Ended", (list,), {"stopped": False, "stop": None})()

    def start_jobs(hub, launch, *_):
        with contextlib.suppress(Killed):
            run = RunFolder(bucket.root / run_path(launch.run))
            begin_attempt(run, str)
            train(run)
        return "trainer"

    hub = SimpleNamespace(namespace="tester", jobs=lambda labels: [], prices=dict, availability=dict)
    monkeypatch.setattr(local, "start_processes", start_processes)
    monkeypatch.setattr(on_jobs, "Hub", lambda *_: hub)
    monkeypatch.setattr(on_jobs, "Bucket", lambda *_: bucket)
    monkeypatch.setattr(on_jobs, "start_jobs", start_jobs)
    monkeypatch.setattr(on_jobs, "follow", lambda *_: "")
    monkeypatch.setattr(shipping, "code_zip", lambda: b"")
    return bucket
