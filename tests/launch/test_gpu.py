"""One GPU, as far as a CPU can show it: what each card gets, what a plan says, and runs on a simulated card."""

import json
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Qwen2Config

from lorakit.devices import Card, require_card
from lorakit.errors import InputError, RunError
from lorakit.launch import describe, filter_problems, load_recipe, plan, planning, replicas, run, try_recipe
from lorakit.launch.memory import shares
from lorakit.launch.services import Vllm
from lorakit.runfolder import EVAL, FINAL, METRICS, is_complete, read_rows, read_run
from lorakit.train.guards import FiniteWeights
from support import ROOT, cards

FLASH = ""  # TRL's own choice
SMALL = {"group_size": 4, "accumulation": 2, "in_flight": 16, "queue_size": 16, "checkpoint_every": 2}
LEVERS = {"share_prompts", "skip_zero_advantages", "gradient_checkpointing", "sync", "sync_every", "lookahead"}


@pytest.fixture
def plug_in(monkeypatch):
    def plug_in(card):
        cards.report(monkeypatch, card)
        return cards.CARDS[card][0] if card else None

    return plug_in


def flag(planned, name):
    command = planned["services"][0]["command"]
    return command[command.index(name) + 1]


def model_of(folder, hidden, intermediate, layers):
    """Only a configuration, with Qwen2.5's vocabulary."""
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": 4}
    Qwen2Config(hidden_size=hidden, intermediate_size=intermediate, num_hidden_layers=layers, **heads).save_pretrained(
        folder
    )
    return folder


@pytest.mark.parametrize(
    ("name", "trainer", "engine", "attention"),
    [
        ("T4", "float16", "float32", "sdpa"),
        ("A10G", "bfloat16", "bfloat16", FLASH),
        ("L4", "bfloat16", "bfloat16", FLASH),
        ("H100", "bfloat16", "bfloat16", FLASH),
        ("H200", "bfloat16", "bfloat16", FLASH),
        ("B200", "bfloat16", "bfloat16", "sdpa"),
        ("Mac", "float32", "float32", "sdpa"),
    ],
)
def test_precision_and_attention_follow_the_card(name, trainer, engine, attention, plug_in):
    recipe = load_recipe(device=plug_in(name))
    card, planned = require_card(recipe.device), plan(recipe)
    assert (card.trainer_dtype(recipe), card.attention(recipe)) == (trainer, attention)
    assert (flag(planned, "--device"), flag(planned, "--dtype")) == (recipe.device, engine)
    for wish in ("sdpa", "kernels-community/flash-attn2@main"):
        assert card.attention(load_recipe(attention=wish)) == wish
    assert card.attention(load_recipe("gpu")) == "sdpa"  # shared prompts need its mask


def test_a_model_that_keeps_overflowing_on_a_t4_is_stopped_and_can_train_in_float32(plug_in):
    def step(scale):
        optimizer = SimpleNamespace(scaler=SimpleNamespace(get_scale=lambda: scale))
        parts = {"model": torch.nn.Linear(1, 1), "optimizer": optimizer}
        FiniteWeights().on_optimizer_step(SimpleNamespace(fp16=True), None, None, **parts)

    step(4096)
    with pytest.raises(RunError, match=r"trl\.fp16=false"):
        step(32)
    assert require_card(plug_in("T4")).trainer_dtype(load_recipe(**{"trl.fp16": False})) == "float32"


@pytest.mark.parametrize("name", ["T4", "L4", "H100"])
@pytest.mark.parametrize("count", [1, 2])
def test_vllm_leaves_the_trainer_its_share(name, count, plug_in, monkeypatch):
    monkeypatch.setattr(planning, "find_vllm", lambda _: Vllm())
    recipe = load_recipe("gpu", device=plug_in(name), engine="vllm", replicas=count)
    card, planned = require_card("cuda"), plan(recipe)
    needed = shares(recipe, card)
    trainer_gb = needed.most_gb - count * needed.replica_gb
    vllm_gb = float(flag(planned, "--gpu-memory-utilization")) * card.gb
    cache_bytes = int(flag(planned, "--kv-cache-memory-bytes"))
    assert count * cache_bytes == 128 * 1024 * 12_288  # every rollout at full length, in 16 bits
    assert vllm_gb > 1 + cache_bytes / 1e9  # 1 GB of weights
    assert trainer_gb > 2 and trainer_gb + count * vllm_gb <= card.gb


def test_a_cache_shrinks_to_what_the_trainer_leaves(plug_in):
    planned = plan(load_recipe("gpu", device=plug_in("T4"), in_flight=1024))
    assert 128 < int(flag(planned, "--num-gpu-blocks-override")) * 16 / 1024 < 1024
    assert planned["memory"].startswith("Memory: up to 15.6 of the 16 GB")


@pytest.mark.parametrize("name", ["T4", "L4", "Mac"])
def test_the_preset_fits_16_gb_with_every_rollout_at_full_length(name, plug_in):
    recipe = load_recipe("gpu", device=plug_in(name))
    card = require_card(recipe.device)
    needed = shares(recipe, Card(name, min(card.gb, 15.6), generation=card.generation))
    assert needed.most_gb < min(card.gb, 15.6) and needed.cache_tokens == recipe.in_flight * recipe.context
    assert f"Memory: up to {needed.most_gb:.1f} of" in describe(plan(recipe))
    assert recipe.eval_dataset and recipe.eval_split != recipe.split


@pytest.mark.parametrize(
    ("key", "source"),
    [
        ("dataset", "absent.jsonl"),
        ("eval_dataset", "data/absent.csv"),
        ("model", "./absent"),
        ("init_adapter", "/absent/final-adapter"),
        ("reward", "absent.py:score"),
    ],
)
def test_a_plan_refuses_a_missing_file(key, source):
    with pytest.raises(InputError, match=r"there is no file or folder .*absent"):
        plan(load_recipe(**{key: source}))


@pytest.mark.parametrize("name", ["H200", "Mac", None])
def test_a_plan_refuses_72b_parameters(name, plug_in, tmp_path):
    recipe = load_recipe(model=model_of(tmp_path, 8192, 29_568, 80), device=plug_in(name) or "cpu")
    with pytest.raises(InputError, match=r"take \d{3} GB .* Choose a smaller model"):
        plan(recipe)


def test_a_plan_warns_of_a_batch_that_may_not_fit_and_refuses_more_ranks_than_cards(plug_in):
    plug_in("T4")
    assert "Warning: Memory: up to" in describe(plan(load_recipe("gpu", micro_batch=8, gradient_checkpointing=False)))
    with pytest.raises(InputError, match="ranks=2 needs a GPU for each, and this machine has 1"):
        plan(load_recipe("gpu", ranks=2))


def test_a_plan_says_what_it_could_not_check(plug_in, tmp_path, monkeypatch):
    plug_in(None)
    monkeypatch.setenv("LORASYNC_VLLM_PYTHON", str(tmp_path / "absent"))
    text = describe(plan(load_recipe("gpu", engine="vllm")))
    for doubt in ("dataset=openai/gsm8k, which is no file", "vLLM, which", "memory: there is no device=cuda here"):
        assert f"Not checked: {doubt}" in text
    assert "On a T4 it would take" in text and "Memory:" not in text
    assert "Not checked: memory: the configuration of" in describe(plan(load_recipe(model=tmp_path)))


@pytest.mark.parametrize(
    ("name", "asked", "other"), [(None, "cuda", "cpu"), ("Mac", "cuda", "mps"), ("T4", "mps", "cuda")]
)
def test_a_missing_device_is_refused_before_anything_starts(name, asked, other, plug_in, tmp_path):
    plug_in(name)
    recipe = load_recipe(device=asked, dataset=tmp_path / "never read.jsonl")
    for start in (
        lambda: run(recipe, tmp_path / "run"),
        lambda: replicas(recipe, tmp_path / "bucket").__enter__(),
        lambda: filter_problems(recipe, tmp_path / "kept.jsonl"),
        lambda: try_recipe(load_recipe(device=asked)),
    ):
        with pytest.raises(
            InputError, match=f"device={asked}, but torch .* finds no such GPU here. Try device={other}"
        ):
            start()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_toy_trains_is_evaluated_and_resumes_on_a_simulated_t4(plug_in, tmp_path, monkeypatch):
    out, users, held_out = tmp_path / "run", tmp_path / "users.log", tmp_path / "held_out.jsonl"
    held_out.write_text('{"prompt": "What is 123+456?", "answer": "579"}')
    for name, value in cards.environment("T4", users).items():
        monkeypatch.setenv(name, value)
    settings = SMALL | load_recipe("gpu").model_dump(include=LEVERS) | {"replicas": 1, "policy_check": False}
    for steps in (2, 3):
        run(load_recipe(device=plug_in("T4"), steps=steps, eval_dataset=held_out, **settings), out)

    programs = [line.split()[2] for line in users.read_text().splitlines()]
    assert sorted(programs) == ["lorakit.local.engine"] * 2 + ["lorakit.train.script"] * 2
    assert [attempt["resumed_from"] for attempt in read_run(out)["attempts"]] == [None, "checkpoint-2"]
    rows = read_rows(out / METRICS)
    assert [row["step"] for row in rows] == [1, 2, 3] and rows[0]["kl"] < 1e-3
    assert [row["step"] for row in read_rows(out / EVAL)] == [0, 2, 3]
    assert (out / "checkpoint-3/scaler.pt").exists()  # which only float16 has
    adam = torch.load(out / "checkpoint-3/optimizer.pt")["state"]
    assert {int(state["step"]) for state in adam.values()} == {3}
    before, after = (load_file(out / name / "adapter_model.safetensors") for name in ("checkpoint-2", FINAL))
    assert is_complete(out / FINAL) and all(not before[name].equal(after[name]) for name in after)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "autocast", "error"), [("L4", ["torch.bfloat16"], 0.05), ("Mac", [], 1e-3)])
def test_a_step_works_on_a_simulated_card_and_fails_if_a_tensor_is_left_behind(name, autocast, error, tmp_path):
    command = [sys.executable, ROOT / "tests/support/on_a_card/one_step.py", cards.CARDS[name][0], tmp_path]
    subprocess.run(command, env=os.environ | cards.environment(name), check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["devices"] == ["simulated:0"] * 2 and found["autocast"] == autocast
    assert found["logprob_error"] < error and 0 < found["gradient"] < float("inf")
    assert found["fast_step_error"] < error
    assert found["reply"] and found["operations_of_try"] > 100
    for part in ("engine", "trainer"):
        assert "Expected all tensors to be on the same device" in found[f"{part}_left_behind"]


def test_the_gpu_benchmark_keeps_what_a_failed_part_found_and_nothing_private(tmp_path, monkeypatch):
    attempt = runpy.run_path(str(ROOT / "tests/benchmarks/gpu.py"))["attempt"]
    monkeypatch.setenv("MY_TOKEN", "open-sesame")
    figures = tmp_path / "part.json"
    program = f"open({str(figures)!r}, 'w').write('{{\"loss\": 1}}'); raise OSError('open-sesame {tmp_path}/a.py')"
    failed = attempt([sys.executable, "-c", program], figures, limit_s=300)
    assert (failed["outcome"], failed["loss"]) == ("failed", 1) and "OSError: [hidden] .../a.py" in failed["log"]
    assert "sesame" not in json.dumps(failed) and str(tmp_path) not in json.dumps(failed)
    hung = attempt([sys.executable, "-c", "import signal; signal.pause()"], tmp_path / "hung.json", limit_s=0.1)
    assert hung["outcome"] == "out of time"
