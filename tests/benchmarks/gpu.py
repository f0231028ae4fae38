"""Makes every outstanding GPU measurement, with no network, and writes one file that you could send us.

Each part runs in a process of its own, so one that fails or runs out of time loses no other. The large models have
the published shapes and random weights. With --small they shrink, to try this script on a CPU.
Kernels from the Hub, such as FlashAttention-3, would be downloads, so PyTorch's own take their place.
"""

import argparse
import contextlib
import json
import os
import platform
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple
from unittest import mock

from lorakit import runfolder
from lorakit.devices import find_card
from lorakit.launch import load_recipe, run, services
from lorakit.launch.jobs import hardware
from lorakit.launch.jobs.specs import accelerate_config
from lorakit.launch.local import start_processes
from lorakit.launch.memory import shares
from lorakit.launch.prepare import begin_attempt, environment, prepare
from lorakit.local import toy
from lorakit.torch_quirks import allocator_environment

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS))
from support import cards  # noqa: E402

HALF_A_BILLION = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
HALF_A_BILLION |= {"num_hidden_layers": 24, "vocab_size": 151_936, "tie_word_embeddings": True}  # Qwen2.5-0.5B
SMALL_STEPS = {"group_size": 4, "accumulation": 2, "in_flight": 16, "queue_size": 16}
COIN = """import zlib


def coin(completion_ids, **_):
    return [float(zlib.crc32(str(ids).encode()) % 2) for ids in completion_ids]
"""


def agreement(row):
    """How far the trainer's probabilities are from the sampler's. At the first step both have the same weights."""
    return {"kl": row["kl"], "shift": row["shift/replica_0"]}


def toy_run(device, folder, small):
    """The toy end to end, with its held-out score before and after."""
    sizes = SMALL_STEPS | {"steps": 4} if small else {}
    held_out = {"eval_dataset": "toy", "eval_samples": 1, "eval_every": 0}
    recipe = load_recipe("fresh", device=device, attention="sdpa", **held_out, **sizes)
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
        prepare(recipe, folder)
        config = folder / "accelerate.json"
        config.write_text(json.dumps(accelerate_config(recipe)))
        folders = services.Folders(folder, folder, folder, begin_attempt(folder, print), config)
        with sharding_on(device), start_processes(recipe, folders, services.Vllm(), print) as running:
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
    attention = "varlen" if card.generation >= 8 or device == "cpu" else "sdpa"

    def modelled_gb(tokens):
        recipe = load_recipe("run5", context=1024, max_tokens=512, token_budget=tokens)
        recipe = recipe.model_copy(update={"attention": attention})
        return hardware.trainer_gb(recipe, hardware.PUBLISHED_SIZE, gpus=1)

    if small:
        sizes = {"tokens": 256, "layers": 1, "vocabulary": 2048, "rows": 2}
    else:
        tokens = next((size for size in (16_384, 8192, 4096, 2048) if modelled_gb(size) < 0.8 * card.gb), 1024)
        sizes = {"tokens": tokens, "rows": 4}
        yield {"modelled_gb": round(modelled_gb(tokens), 2)}
    options = step.parse(services.flags(attention=attention, **sizes))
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
    sizes = {"context": 256, "max_tokens": 64, "in_flight": 8} if small else {}
    recipe = load_recipe("gpu", model=model, dataset="toy", subset="", device=device, **sizes, **settings)
    return recipe, shares(recipe, find_card(device))


def preset_run(device, folder, small):
    """Three steps of the preset gpu. Random weights never end a reply, so every reply has the full length."""
    reward = folder.with_name("coin.py")
    reward.write_text(COIN)
    settings = {"steps": 3, "reward": f"{reward}:coin", "eval_dataset": ""} | ({"accumulation": 2} if small else {})
    recipe, planned = preset_gpu(device, folder, small, **settings)
    yield {"modelled_gb": round(planned.most_gb, 2), "dtype": find_card(device).trainer_dtype(recipe)}
    rows = runfolder.read_rows(run(recipe, folder) / runfolder.METRICS)
    shown = ("kl", "perf/step_s", "perf/fwd_bwd_s", "perf/rollout_wait_s", "batch/trained_tokens_per_step")
    yield {"first_step": agreement(rows[0])} | {name: [row.get(name) for row in rows] for name in shown}


def memory(device):
    import torch

    if device == "cuda":
        free, total = torch.cuda.mem_get_info()  # with CUDA's context, and any other program on the card
        return {"peak_gb": torch.cuda.max_memory_reserved() / 1e9, "card_in_use_gb": (total - free) / 1e9}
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
    sizes = {"max_model_len": recipe.context, "num_gpu_blocks_override": planned.cache_tokens // 16}
    engine = Engine(EngineConfig(recipe.model, device=device, dtype=dtype, logprobs_mode="processed_logprobs", **sizes))
    random_adapter(folder, seed=0, model=recipe.model)
    adapter = engine.load("v1", str(folder))
    shared = random.choices(range(256), k=recipe.context - 128)  # this saves time, and no memory
    for _ in range(recipe.in_flight):
        engine.add(Request(shared + random.choices(range(256), k=96), Sampling(32, ignore_eos=True), adapter))
    while engine.waiting:
        engine.step()
    rollouts, seconds = len(engine.running), [seconds_of(engine.step) for _ in range(10)]
    yield {"rollouts": rollouts, "median_pass_s": median(seconds), **memory(device)}


class Part(NamedTuple):
    measure: Callable
    share: int  # of the time. What a part leaves goes to the next
    needs_cuda: bool = False  # or the CPU in its place
    as_t4: bool = False  # in the T4's precision, on whatever card is here


PARTS = {
    "toy_run": Part(toy_run, 2),
    "trainer_memory": Part(trainer_memory, 1),
    "engine_memory": Part(engine_memory, 1),
    "preset_run": Part(preset_run, 3),
    "fsdp2_resume": Part(fsdp2_resume, 2, needs_cuda=True),
    "step_speed": Part(step_speed, 4, needs_cuda=True),
    "toy_run_as_t4": Part(toy_run, 2, needs_cuda=True, as_t4=True),
    "trainer_memory_as_t4": Part(trainer_memory, 1, needs_cuda=True, as_t4=True),
    "engine_memory_as_t4": Part(engine_memory, 1, needs_cuda=True, as_t4=True),
    "preset_run_as_t4": Part(preset_run, 3, needs_cuda=True, as_t4=True),
}


def scrubbed(text):
    """Without secrets, folders or the machine's name."""
    secrets = [value for name, value in os.environ.items() if re.search("TOKEN|SECRET|KEY|PASSWORD", name.upper())]
    for private in (*secrets, str(Path.home()), platform.node()):
        text = text.replace(private, "[hidden]") if len(private) > 5 else text
    text = re.sub(r"hf_\w{20,}", "[hidden]", text)
    return re.sub(r"""[^\s"'=(]*/[^\s"']*/|(?<![\w.])/(?=\w)""", ".../", text)


def attempt(command, figures, limit_s, env=None):
    """How the command ended, with what it had written to the file `figures` by then."""
    log, started = figures.with_suffix(".log"), time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, start_new_session=True, env=env)
    try:
        outcome = "failed" if process.wait(limit_s) else "done"
    except subprocess.TimeoutExpired:
        outcome = "out of time"
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    result = {"outcome": outcome, "wall_s": round(time.monotonic() - started)}
    result |= json.loads(figures.read_text()) if figures.exists() else {}
    if outcome != "done":
        result["log"] = scrubbed(log.read_text(errors="replace")).splitlines()[-40:]
    return result


def measure(name, options):
    figures = {}
    for more in PARTS[name].measure(options.device, options.inside / name, options.small):
        figures |= more
        runfolder.write_json(options.inside / f"{name}.json", figures)


def measure_all(names, options, started):
    card = find_card(options.device)
    report = {"kind": "measured, except modelled_gb", "small": options.small, "device": options.device}
    report |= {"card": card._asdict(), **environment(), "parts": {}}
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), os.getenv("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    os.environ |= allocator_environment()  # as in a run
    runfolder.write_json(options.out, report)
    due = started
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in names:
            part = PARTS[name]
            print(f"{name}: {part.measure.__doc__}", flush=True)
            due += 60 * options.minutes * part.share / sum(PARTS[each].share for each in names)
            flags = services.flags(parts=name, device=options.device, small=options.small, inside=folder)
            env = os.environ | ({"PYTHONPATH": cards.python_path()} if part.as_t4 else {})
            command = [sys.executable, __file__, *flags]
            result = attempt(command, Path(folder, f"{name}.json"), due - time.monotonic(), env)
            report["parts"][name] = result
            runfolder.write_json(options.out, report)
            print(f"  {result['outcome']} after {result['wall_s']} s", *result.get("log", [])[-1:], flush=True)
    print(f"Wrote {options.out}.")
    return all(result["outcome"] == "done" for result in report["parts"].values())


if __name__ == "__main__":
    started, names = time.monotonic(), list(PARTS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--minutes", type=float, default=20, help="for all parts together")
    parser.add_argument("--small", action="store_true", help="small models and few steps")
    parser.add_argument("--device", help=argparse.SUPPRESS)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)  # the folder, in a part's own process
    options = parser.parse_args()
    options.device = options.device or next(filter(find_card, ("cuda", "mps", "cpu")))
    chosen = [name for name in PARTS if name in options.parts]
    if options.inside:
        measure(*chosen, options)
    elif options.device == "cpu" and not options.small:
        parser.error("torch finds no GPU here. To try this script on a CPU, add --small.")
    else:
        possible = [name for name in chosen if options.device != "mps" or not PARTS[name].needs_cuda]
        sys.exit(not measure_all(possible, options, started))
