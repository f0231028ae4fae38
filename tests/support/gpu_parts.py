"""What tests/benchmarks/gpu.py measures. Each part takes a device, a folder and `small`, and yields its figures."""

import json
import random
import resource
import subprocess
import sys
import time
from dataclasses import replace
from statistics import mean, median
from unittest import mock

from lorakit import runfolder, sizes
from lorakit.devices import BFLOAT16_GENERATION, find_card
from lorakit.launch import load_recipe, run, services, start
from lorakit.launch.jobs.specs import accelerate_config
from lorakit.launch.local import start_processes
from lorakit.launch.memory import shares
from lorakit.launch.prepare import begin_attempt, prepare
from lorakit.local import toy

HALF_A_BILLION = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
HALF_A_BILLION |= {"num_hidden_layers": 24, "vocab_size": 151_936, "tie_word_embeddings": True}  # Qwen2.5-0.5B
SMALL_STEPS = {"group_size": 4, "accumulation": 2, "in_flight": 16, "queue_size": 16}
COIN = """import zlib


def coin(completion_ids, **_):
    return [float(zlib.crc32(str(ids).encode()) % 2) for ids in completion_ids]
"""


def agreement(row):
    """How far the trainer's probabilities are from the sampler's. At the first step both have the same weights."""
    return {
        "kl": row["kl"],
        "shift": row["shift/replica_0"],
        "gap": row["first_step/gap"],
        "limit": row["first_step/limit"],
    }


def toy_run(device, folder, small):
    """The toy end to end, with its held-out score before and after."""
    fewer = SMALL_STEPS | {"steps": 4} if small else {}
    held_out = {"eval_dataset": "toy", "eval_samples": 1, "eval_every": 0}
    recipe = load_recipe("fresh", device=device, attention="sdpa", **held_out, **fewer)
    out = run(recipe, folder)
    rows = runfolder.read_rows(out / runfolder.METRICS)
    yield {
        "dtype": find_card(device).trainer_dtype(recipe),
        "first_step": agreement(rows[0]),
        "reward": [round(row["reward"], 3) for row in rows],
        "mean_kl": mean(row["kl"] for row in rows),
        "median_step_s": median(row["perf/step_s"] for row in rows[1:]),
        "held_out": {row["step"]: row["pass@1"] for row in runfolder.read_rows(out / runfolder.EVAL)},
    }


def fsdp2_resume(device, folder, small):
    """Two steps as on Jobs, under `accelerate launch`, and then two more from the sharded checkpoint."""
    import torch
    from safetensors.torch import load_file
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    ranks = min(2, find_card(device).gpus)
    settings = SMALL_STEPS | {"device": device, "ranks": ranks, "replicas": 1, "sync_every": 1, "checkpoint_every": 2}
    yield {"ranks": ranks}
    for steps in (2, 4):
        recipe = load_recipe(steps=steps, attention="sdpa", **settings)
        prepared = prepare(recipe, folder)
        config = folder / "accelerate.json"
        config.write_text(json.dumps(accelerate_config(recipe)))
        folders = services.Folders(folder, folder, folder, begin_attempt(prepared, print), config)
        with sharding_on(device), start_processes(prepared.recipe, folders, services.Vllm(), print) as running:
            yield {f"kl_until_step_{steps}": [row["kl"] for row in running]}

    first_published = min(folder.glob(".vllm_lora/trl-policy-a2-v*"))
    saved, resumed = (
        load_file(one / "adapter_model.safetensors") for one in (folder / "checkpoint-2", first_published)
    )
    dcp_to_torch_save(folder / "checkpoint-4/optimizer_0", folder / "adam.pt")
    adam = torch.load(folder / "adam.pt")["optimizer"]["state"]
    checks = {
        "adapter_restored": all(saved[name].equal(resumed[name]) for name in saved),
        "adam_restored": {int(state["step"]) for state in adam.values()} == {4},
        "final_adapter_sealed": runfolder.is_complete(folder / runfolder.FINAL),
    }
    yield checks
    assert all(checks.values()), checks


def sharding_on(device):
    """accelerate shards on a CPU only through the tests' own entry."""
    usual = services.trainer_services

    def on_the_cpu(*arguments):
        (trainer,) = usual(*arguments)
        command = [word.replace("lorakit.train.script", "support.fsdp_on_cpu") for word in trainer.command]
        return [replace(trainer, command=command, env={"RENDEZVOUS": "env://"})]

    return mock.patch.object(services, "trainer_services", on_the_cpu if device == "cpu" else usual)


def step_speed(device, folder, small):
    """step.py, with the published row if the card holds it, and else with the longest that it does."""
    import step

    card = find_card(device)
    attention = "varlen" if card.generation >= BFLOAT16_GENERATION or device == "cpu" else "sdpa"

    def modelled_gb(tokens):
        recipe = load_recipe("run5", context=1024, max_tokens=512, token_budget=tokens)
        recipe = recipe.model_copy(update={"attention": attention})
        return sizes.trainer_gb(recipe, sizes.PUBLISHED_SIZE, gpus=1)

    if small:
        shape = {"tokens": 256, "layers": 1, "vocabulary": 2048, "rows": 2}
    else:
        tokens = next((size for size in (16_384, 8192, 4096, 2048) if modelled_gb(size) < 0.8 * card.gb), 1024)
        shape = {"tokens": tokens, "rows": 4}
        yield {"modelled_gb": round(modelled_gb(tokens), 2)}
    options = step.parse(services.flags(attention=attention, **shape))
    yield {"settings": vars(options), "full_size": options.tokens == 16_384}
    for results in step.compare(options):
        fast = {name: results[name]["seconds"] for name in ("fast", "fast and skip") if name in results}
        yield results | {"times_trls_speed": {name: round(results["trl"]["seconds"] / fast[name], 2) for name in fast}}


def preset_gpu(device, folder, small, **settings):
    """The preset on a model of its shape, and the plan's figures for it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

    model = folder.with_name("model")
    if not (model / "tokenizer.json").exists():
        config = Qwen2Config(**HALF_A_BILLION | ({"num_hidden_layers": 1, "vocab_size": 2048} if small else {}))
        AutoModelForCausalLM.from_config(config).half().save_pretrained(model)
        AutoTokenizer.from_pretrained(toy.MODEL).save_pretrained(model)
    shorter = {"context": 256, "max_tokens": 64, "in_flight": 8} if small else {}
    recipe = load_recipe("gpu", model=model, dataset="toy", subset="", device=device, **shorter, **settings)
    return recipe, shares(recipe, find_card(device))


def preset_run(device, folder, small):
    """Three steps of the preset gpu. Random weights never end a reply, so every reply has the full length."""
    reward = folder.with_name("coin.py")
    reward.write_text(COIN)
    settings = {"steps": 3, "reward": f"{reward}:coin", "eval_dataset": ""} | ({"accumulation": 2} if small else {})
    recipe, planned = preset_gpu(device, folder, small, **settings)
    yield {"modelled_gb": round(planned.most_gb, 2), "dtype": find_card(device).trainer_dtype(recipe)}
    rows, in_use = [], []
    with start(recipe, folder) as running:
        for row in running:
            rows.append(row)
            in_use.append(card_in_use_gb() if device == "cuda" else 0)
    yield {"card_in_use_gb": max(in_use)}
    shown = ("kl", "perf/step_s", "perf/fwd_bwd_s", "perf/rollout_wait_s", "batch/trained_tokens_per_step")
    yield {"first_step": agreement(rows[0])} | {name: [row.get(name) for row in rows] for name in shown}


def card_in_use_gb():
    """By all programs together, with their CUDA contexts."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return round(int(subprocess.check_output(command)) * 2**20 / 1e9, 2)


def memory(device):
    import torch

    if device == "cuda":
        return {"peak_gb": torch.cuda.max_memory_reserved() / 1e9, "card_in_use_gb": card_in_use_gb()}
    if device == "mps":
        return {"peak_gb": torch.mps.driver_allocated_memory() / 1e9}
    return {"peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)}


def seconds_of(work):
    started = time.perf_counter()
    work()
    return round(time.perf_counter() - started, 4)


def trainer_memory(device, folder, small):
    """The trainer of the preset gpu, on its longest row."""
    from lorakit.task.chat import Turn
    from support import bare_trainer, one_process

    recipe, planned = preset_gpu(device, folder, small)
    yield {"modelled_gb": planned.most_gb - planned.replica_gb, "dtype": find_card(device).trainer_dtype(recipe)}
    trainer, loop = one_process.build(recipe, folder)
    bare_trainer.ready(trainer)
    samples = one_process.samples_of_a_group(loop, lambda prompt: Turn(prompt, [1], [0.0]))[: recipe.micro_batch]
    for sample in samples:
        sample.input_ids = random.choices(range(256), k=recipe.context)
        sample.completion_mask = [0] * (recipe.context - recipe.max_tokens) + [1] * recipe.max_tokens
        sample.old_log_probs, sample.advantage = [0.0] * recipe.context, 1.0
    row = bare_trainer.on_policy(trainer, one_process.micro_batch(trainer, samples))
    seconds = [seconds_of(lambda: bare_trainer.gradient(trainer, row)) for _ in range(3)]
    yield {"row_tokens": row["input_ids"].numel(), "row_s": seconds, **memory(device)}


def engine_memory(device, folder, small):
    """The engine of the preset gpu, with every rollout near the end of its context."""
    from lorakit.local.engine.core import Engine, EngineConfig, Request
    from lorakit.local.engine.sampling import Sampling
    from support.adapters import random_adapter

    recipe, planned = preset_gpu(device, folder, small)
    dtype = find_card(device).engine_dtype
    yield {"modelled_gb": planned.replica_gb, "dtype": dtype}
    room = {"max_model_len": recipe.context, "num_gpu_blocks_override": planned.cache_tokens // 16}
    engine = Engine(EngineConfig(recipe.model, device=device, dtype=dtype, logprobs_mode="processed_logprobs", **room))
    random_adapter(folder, seed=0, model=recipe.model)
    adapter = engine.load("v1", str(folder))
    shared = random.choices(range(256), k=recipe.context - 128)  # this saves time, and no memory
    for _ in range(recipe.in_flight):
        engine.add(Request(shared + random.choices(range(256), k=96), Sampling(32, ignore_eos=True), adapter))
    while engine.waiting:
        engine.step()
    rollouts, seconds = len(engine.running), [seconds_of(engine.step) for _ in range(10)]
    yield {"rollouts": rollouts, "median_pass_s": median(seconds), **memory(device)}
