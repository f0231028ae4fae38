"""The embedded engine beside llama.cpp and vLLM's CPU build: SmolLM2 with a rank-1 adapter, in float32, over HTTP.

Each server gets all the cores, and the same requests: groups of eight, with prompts of 48 tokens and replies of 32.
vLLM's adapter is in bfloat16, since its CPU build has no other. This needs llama-server on the PATH, the package
gguf, and LORASYNC_VLLM_PYTHON.
"""

import asyncio
import contextlib
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp
import torch
from transformers import AutoTokenizer

from lorakit.cores import usable_cores
from lorakit.launch import load_recipe, services
from lorakit.launch.fleet import find_vllm
from lorakit.launch.processes import Processes, free_ports
from lorakit.products import use_onednn_to_generate
from support import ROOT
from support.adapters import random_adapter
from support.as_gguf import convert
from support.results import save

MODEL = load_recipe("smol").model
WIDTHS, GROUP, PROMPT_TOKENS, REPLY_TOKENS, SEEDS = (16, 64), 8, 48, 32, 3
UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
TOKENIZER = AutoTokenizer.from_pretrained(MODEL)
# Prompts are English, since random tokens get replies with broken characters, on which llama.cpp fails.
TEXT = TOKENIZER.encode(" ".join((ROOT / "LICENSE").read_text().split()))


def our_service(engine, folder):
    recipe = load_recipe("smol", engine=engine)
    replica, _ = services.replica_services(recipe, folder, folder, free_ports(), find_vllm(recipe))
    replica.env["OMP_NUM_THREADS"] = str(usable_cores())
    return replica


def llama_cpp(folder):
    model, adapter, port = folder / "model.gguf", folder / "adapter.gguf", next(free_ports())
    convert(MODEL, folder / "adapter", model, adapter)
    settings = services.flags(model=model, lora=adapter, host="127.0.0.1", port=port, threads=usable_cores())
    settings += services.flags(parallel=max(WIDTHS), ctx_size=256 * max(WIDTHS), cache_ram=0)
    settings += services.flags(cache_type_k="f32", cache_type_v="f32")
    return services.Service("llama", "replica", ["llama-server", *settings], url=f"http://127.0.0.1:{port}")


class Client:
    def __init__(self, session, is_llama_cpp):
        self.session, self.is_llama_cpp = session, is_llama_cpp

    async def post(self, path, body):
        async with self.session.post(path, json=body) as response:
            assert response.ok, await response.text()
            return response, await response.read()

    async def start(self, adapter):
        async with asyncio.timeout(300):
            while True:
                with contextlib.suppress(aiohttp.ClientError):
                    async with self.session.get("/health", raise_for_status=True):
                        break
                await asyncio.sleep(0.5)
        if not self.is_llama_cpp:
            await self.post("/v1/load_lora_adapter", {"lora_name": "adapter", "lora_path": str(adapter)})

    async def replies(self, prompt, count, temperature=1.0):
        """llama.cpp shares a prompt only between the replies of one request, so it gets a group as one."""
        body = {"model": "adapter", "prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True, **UNFILTERED}
        body["temperature"] = temperature
        bodies = [body | {"n": count}] if self.is_llama_cpp else [body] * count
        answers = await asyncio.gather(*(self.post("/v1/completions", each) for each in bodies))
        parsed = [await response.json() for response, _ in answers]
        texts = [choice["text"] for answer in parsed for choice in answer["choices"]]
        assert len(texts) == count
        return texts

    async def seconds(self, width, seed):
        rng = random.Random(f"{width} {seed}")
        starts = rng.sample(range(len(TEXT) - PROMPT_TOKENS), width // GROUP)
        prompts = [TEXT[start : start + PROMPT_TOKENS] for start in starts]
        started = time.perf_counter()
        await asyncio.gather(*(self.replies(prompt, GROUP) for prompt in prompts))
        return time.perf_counter() - started


async def measure(service, adapter):
    async with aiohttp.ClientSession(service.url) as session:
        client = Client(session, service.name == "llama")
        await client.start(adapter)
        prompt = TOKENIZER.encode("The three largest cities of France are")
        (greedy,) = await client.replies(prompt, 1, temperature=0)  # shows that all three compute one model
        await client.seconds(min(WIDTHS), "warm-up")
        seconds = {width: [round(await client.seconds(width, seed), 2) for seed in range(SEEDS)] for width in WIDTHS}
    rates = {width: round(width * REPLY_TOKENS / median(each), 1) for width, each in seconds.items()}
    return {"tokens_per_s": rates, "seconds": seconds, "greedy": greedy}


def limits(policy):
    """Reply tokens a second, if a request cost only its products with the frozen weights.

    `at_peak` takes the best rate of one large product. `products_alone` runs the very products, which with few rows
    wait for memory.
    """
    layers = [layer for name, layer in policy.named_modules() if type(layer) is torch.nn.Linear and "lora_" not in name]
    *body, head = layers
    large = torch.nn.Linear(2048, 2048, bias=False)
    use_onednn_to_generate(torch.nn.ModuleList([*layers, large]).requires_grad_(False))

    def best_s(layers, rows):
        inputs = {layer.in_features: torch.randn(rows, layer.in_features) for layer in layers}
        times = []
        for _ in range(4):
            started = time.perf_counter()
            for layer in layers:
                layer.forward(inputs[layer.in_features])
            times.append(time.perf_counter() - started)
        return min(times)

    peak = 2 * 2048**3 / best_s([large], 2048)
    result = {"peak_gflops": round(peak / 1e9), "at_peak": {}, "products_alone": {}}
    body_size = sum(layer.weight.numel() for layer in body)
    for width in WIDTHS:
        prompt_rows, replies = width // GROUP * PROMPT_TOKENS, width * REPLY_TOKENS
        flops = 2 * (body_size * (prompt_rows + replies) + head.weight.numel() * replies)
        result["at_peak"][width] = round(replies / (flops / peak))
        seconds = best_s(body, prompt_rows) + REPLY_TOKENS * best_s([*body, head], width)
        result["products_alone"][width] = round(replies / seconds)
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = {"limits": limits(random_adapter(folder / "adapter", seed=0, model=MODEL))}
        print(results, flush=True)
        servers = {"embedded": our_service("embedded", folder), "llama.cpp": llama_cpp(folder)}
        for label, service in (servers | {"vLLM": our_service("vllm", folder)}).items():
            with Processes(folder / "logs") as processes:
                processes.start(service)
                results[label] = asyncio.run(measure(service, folder / "adapter"))
            print(label, results[label], flush=True)
    save("engines", results)
