"""TRL 1.14.2's own training step beside the fast one: time, peak memory, recompilations and agreement.

The model has Qwen2.5-Math-1.5B's shape and random weights, so nothing is downloaded. As in the published runs it is
under FSDP2 in bfloat16, here with one rank. The float32 variant only says how large bfloat16's own error is.
Neither side has the Hub's kernels for norms and activations, which transformers fetches in a real run.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch._dynamo.utils import counters
from transformers import Qwen2Config

from lorakit.train.fast_step import skip_zero_advantages, speed_up
from support.bare_trainer import QWEN, bare_trainer, gradient, logprobs, on_policy, packed_row, ready, relative_error
from support.results import save

GPU = torch.cuda.is_available()


def measure(variant, rows, options):
    """Runs in a process of its own, so that the peak memory is this variant's."""
    exact = variant == "float32"
    with tempfile.TemporaryDirectory() as folder:
        config = Qwen2Config(**QWEN | {"num_hidden_layers": options.layers, "vocab_size": options.vocabulary})
        # No variable-length kernel takes float32, and without checkpointing its activations would not fit.
        settings = {"attention": "sdpa", "activation_checkpointing": True} if exact else {"bf16": not options.float32}
        trainer = bare_trainer(config, folder, gpu=GPU, **{"attention": options.attention} | settings)
        if variant.startswith("fast"):
            speed_up(trainer.model, trainer.temperature)
        if variant.endswith("skip"):
            skip_zero_advantages(trainer)
        torch.distributed.init_process_group(init_method=f"file://{folder}/group", rank=0, world_size=1)
        ready(trainer, fsdp=not exact)
        if exact:
            rows = [on_policy(trainer, row) for row in rows]
        result = {"rows": rows, "logprobs": logprobs(trainer, rows[0])[0], "gradient": gradient(trainer, rows[0])[1]}
        if not exact:
            graphs, started = counters["stats"]["unique_graphs"], time.perf_counter()
            for row in rows[1:]:
                gradient(trainer, row)  # which waits for the GPU
            result["seconds"] = time.perf_counter() - started
            result["recompilations"] = counters["stats"]["unique_graphs"] - graphs
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            result["peak_gb"] = (torch.cuda.max_memory_allocated() if GPU else resident) / 1e9
            if options.profile and variant in ("trl", "fast"):
                result["profile_s"] = profile(trainer, rows[0])
        torch.distributed.destroy_process_group()
    return result


def profile(trainer, row):
    with torch.profiler.profile() as profiler:
        gradient(trainer, row)
    own = "self_device_time_total" if GPU else "self_cpu_time_total"
    events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, own))
    return {event.key[:60]: round(getattr(event, own) / 1e6, 3) for event in events[:10]}


def apart(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def compare(options):
    """Yields the results so far, after each variant."""
    sizes = (options.tokens, options.vocabulary, options.tokens * 1200 // 16_384, options.zero_share)
    truth = apart("float32", [packed_row(seed, *sizes) for seed in range(options.rows + 1)], options)
    results = {"row_tokens": [row["input_ids"].numel() for row in truth["rows"][1:]]}
    for variant in ("trl", "fast", "fast and skip"):
        got = apart(variant, truth["rows"], options)
        results[variant] = {key: round(got[key], 2) for key in ("seconds", "peak_gb", "recompilations")} | {
            "logprob_error": round((got["logprobs"] - truth["logprobs"]).abs().mean().item(), 7),
            "gradient_error": round(relative_error(got["gradient"], truth["gradient"]), 7),
            "profile_s": got.get("profile_s"),
        }
        print(variant, results[variant], flush=True)
        yield results


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_384, help="the most in a row")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--vocabulary", type=int, default=QWEN["vocab_size"])
    parser.add_argument("--rows", type=int, default=6, help="timed, after one to warm up")
    parser.add_argument("--zero-share", type=float, default=0.25, help="of the samples, have no advantage")
    parser.add_argument("--attention", default="varlen", help="or kernels-community/flash-attn3")
    parser.add_argument("--float32", action="store_true", help="for a CPU with no bfloat16, which would take hours")
    parser.add_argument("--profile", action="store_true", help="also list the ten costliest operations")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    *_, results = compare(parse())
    save("step-gpu" if GPU else "step-cpu", results, torch.cuda.get_device_name() if GPU else "no GPU")
