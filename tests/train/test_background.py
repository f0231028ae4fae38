"""The publisher on TRL's own trainer, with a server whose loads end when the test says so."""

import json
import queue
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from lorakit.launch import load_recipe, run
from lorakit.local import toy
from lorakit.runfolder import is_complete, read_rows
from lorakit.train.compat import save_adapter
from lorasync.background import PublishError, publish_in_background
from support.bare_trainer import bare_trainer
from support.commands import wait_for


class Server:
    def __init__(self):
        self.held, self.most, self.loading, self.calls = {}, 0, None, []
        self.outcomes = queue.Queue()
        self.outcomes.put(None)

    def load_lora_adapter(self, name, path):
        assert self.loading is None
        self.loading = name
        error = self.outcomes.get(timeout=60)
        self.loading = None
        if error:
            raise error
        self.held[name] = load_file(Path(path, "adapter_model.safetensors"))
        self.most = max(self.most, len(self.held))

    def unload_lora_adapter(self, name):
        self.held.pop(name, None)

    def pause(self):
        self.calls.append("pause")

    def resume(self):
        self.calls.append("resume")


class Rig:
    def __init__(self, folder, max_staleness=4, finish=True):
        self.trainer = trainer = bare_trainer(
            AutoConfig.from_pretrained(toy.MODEL), folder, max_staleness=max_staleness
        )
        self.server = trainer.vllm_client = Server()
        self.asked_for = []
        trainer._lora_sync, trainer.rollout_worker = True, SimpleNamespace(update_model_version=self._move)
        self.publisher = publish_in_background(trainer, finish=finish)
        self.sync()

    def _move(self, version):
        assert f"trl-policy-v{version}" in self.server.held
        self.asked_for.append(version)

    def sync(self):
        """Every weight of version N is N."""
        for weight in self.trainer.model.parameters():
            if weight.requires_grad:
                weight.data.fill_(self.trainer.model_version + 1)
        self.trainer._sync_weight()

    def land(self):
        version = int(wait_for(lambda: self.server.loading, every=0.002).rpartition("v")[2])
        self.server.outcomes.put(None)
        self.publisher.wait(version)


def test_training_goes_on_and_the_newest_snapshot_goes_next(tmp_path):
    rig = Rig(tmp_path)
    rig.sync()
    wait_for(lambda: rig.server.loading)
    rig.sync()
    rig.sync()
    assert (rig.trainer.model_version, rig.asked_for) == (4, [1])
    rig.land()
    rig.land()
    assert rig.asked_for == [1, 2, 4] and rig.server.calls == ["pause", "resume"]  # the first is TRL's own
    for name, tensors in rig.server.held.items():
        assert all((tensor == int(name[-1])).all() for tensor in tensors.values())
    rig.publisher.on_step_end(None, None, None)
    logged = rig.trainer._metrics["train"]
    assert (sum(logged["sync/skipped_total"]), len(logged["sync/publish_s"])) == (1, 2)


def test_it_writes_what_trl_would(tmp_path):
    rig = Rig(tmp_path)
    rig.sync()
    rig.land()
    save_adapter(rig.trainer, str(tmp_path / "trl"))
    ours, theirs = tmp_path / ".vllm_lora/trl-policy-v2", tmp_path / "trl"
    torch.testing.assert_close(*(load_file(f / "adapter_model.safetensors") for f in (ours, theirs)), atol=0, rtol=0)
    assert json.loads((ours / "adapter_config.json").read_text()) == json.loads(
        (theirs / "adapter_config.json").read_text()
    )


@pytest.mark.parametrize("max_staleness", [1, 2, 4])
def test_slots_and_folders_stay_bounded_whatever_the_timing(tmp_path, max_staleness):
    rig, rng = Rig(tmp_path, max_staleness), random.Random(max_staleness)
    for _ in range(60):
        behind = rig.trainer.model_version - rig.publisher.served
        if behind == max_staleness or (behind and rng.random() < 0.4):
            rig.land()
        else:
            rig.sync()
        fresh = [v for v in rig.asked_for if rig.trainer.model_version - v <= max_staleness]
        assert fresh and all(f"trl-policy-v{version}" in rig.server.held for version in fresh)
    folders = {path.name for path in (tmp_path / ".vllm_lora").glob("trl*")}
    assert rig.server.most <= max_staleness + 2 and set(rig.server.held) <= folders
    assert len(folders) <= 2 * max_staleness + 2
    while rig.publisher.served < rig.trainer.model_version:
        rig.land()


@pytest.mark.parametrize("max_staleness", [0, 1])
def test_the_trainer_waits_before_every_rollout_would_be_stale(tmp_path, max_staleness):
    rig = Rig(tmp_path, max_staleness)
    for _ in range(max_staleness):
        rig.sync()
    wait_for(lambda: rig.server.loading or not max_staleness)
    trainer = threading.Thread(target=rig.sync)
    trainer.start()
    trainer.join(0.3)
    assert trainer.is_alive()
    for _ in range(max_staleness + 1):
        rig.land()
    trainer.join()


@pytest.mark.parametrize("where", ["on_step_end", "on_train_end"])
def test_a_failed_publish_surfaces(tmp_path, where):
    rig = Rig(tmp_path)
    rig.sync()
    rig.server.outcomes.put(OSError("504, no replica loaded it"))
    wait_for(lambda: rig.publisher._error)
    with pytest.raises(PublishError, match="504, no replica loaded it"):
        getattr(rig.publisher, where)(None, None, None)
    assert rig.asked_for == [1]


def test_a_trainer_that_would_merge_weights_is_refused(tmp_path):
    with pytest.raises(ValueError, match="adapter-only"):
        publish_in_background(bare_trainer(AutoConfig.from_pretrained(toy.MODEL), tmp_path))


@pytest.mark.slow
def test_a_run_on_a_late_bucket_with_the_fast_step(shared_replica, shared_bucket, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling is tested elsewhere, and takes a minute
    settings = {"sync": "background", "sync_every": 1, "max_staleness": 4, "steps": 16, "accumulation": 4}
    settings["group_size"] = 4  # so that some groups are sure to have equal rewards
    recipe = load_recipe(fast_step=True, skip_zero_advantages=True, **settings, **shared_replica)
    out = run(recipe, shared_bucket / "background")
    rows, events = read_rows(out / "metrics.jsonl"), read_rows(out / "sync.jsonl")
    assert is_complete(out / "final-adapter") and rows[0]["kl"] < 1e-6
    assert max(row.get("sample/staleness_max", 0) for row in rows) <= 4
    assert any(row["sync/versions_behind"] for row in rows) and any(row["batch/skipped_token_frac"] for row in rows)
    published = {event["name"]: event["time"] for event in events if event["event"] == "published"}
    assert len(published) > 2 and sum(event["event"] == "pause" for event in events) == 1
    assert all(r["status"] == 200 and r["time"] > published[r["model"]] for r in read_rows(out / "routing.jsonl"))
