"""Continuous batching: each `step` admits waiting requests and gives every running one its next token. No I/O."""

import random
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM

from ... import torch_quirks
from ...products import use_onednn_to_generate
from ...task.replies import load_tokenizer
from ...threads import Threads
from . import attention
from .adapters import Adapter, MultiLora
from .blocks import BlockPool
from .sampling import Sampling, sample

PREFILL_TOKENS_PER_STEP = 512  # keeps steps short, so loads and pauses get their turn
_PREFILL_TOKENS_ON_A_GPU = 4096


@dataclass(frozen=True)
class EngineConfig:
    """Named after vLLM's flags."""

    model: str
    revision: str | None = None
    tokenizer: str = ""  # the model's own, unless another folder is named
    served_model_name: str = ""
    dtype: str = "float32"
    max_model_len: int = 4096
    block_size: int = 16
    num_gpu_blocks_override: int = 1024
    max_num_seqs: int = 256
    max_lora_rank: int = 16
    max_loras: int = 1
    max_cpu_loras: int = 0
    logprobs_mode: str = "raw_logprobs"
    seed: int = 0
    token_time_s: float = 0.0  # ours: a step lasts this long at least, so that a laptop can imitate a GPU's pace
    device: str = "cpu"


@dataclass(eq=False)
class Request:
    """The caller fills the first four fields. The engine writes the results, and keeps its own state in the rest."""

    prompt: list[int]
    sampling: Sampling
    adapter: Adapter | None = None
    cache_salt: str | None = None

    output: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)  # a position's sampled token first
    prompt_logprobs: list[tuple[float, int]] = field(default_factory=list)  # with the rank, from the second token on
    cached_tokens: int = 0
    finish_reason: str | None = None

    blocks: list[int] = field(default_factory=list)
    slots: torch.Tensor = field(default_factory=torch.Tensor)
    computed: int = 0  # tokens whose keys and values are in the cache
    rng: random.Random = field(default_factory=random.Random)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def uncomputed(self) -> int:
        return len(self.prompt) + len(self.output) - self.computed

    @property
    def namespace(self) -> tuple[str | None, str | None]:
        # The adapter's name and not its weights, as in vLLM: a reused name finds the old weights' cache.
        return self.adapter.name if self.adapter else None, self.cache_salt


class Engine:
    """One model with its adapters and cache. `add` requests and call `step` until they end, or use `generate`."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._threads = Threads()
        self.tokenizer, self._eos = load_tokenizer(config.tokenizer or config.model, config.revision)
        torch_quirks.avoid_cudnn_attention()
        model = AutoModelForCausalLM.from_pretrained(
            config.model,
            revision=config.revision,
            dtype=config.dtype,
            attn_implementation=attention.NAME,
            use_kernels=False,  # they would come from the Hub, unpinned
        )
        self.model = model.to(config.device).eval().requires_grad_(False)
        use_onednn_to_generate(self.model)
        blocks = max(config.num_gpu_blocks_override, -(-config.max_model_len // config.block_size))
        self.pool = BlockPool(blocks, config.block_size)
        self._cache = attention.PagedCache(blocks * config.block_size, config.device)
        self._lora = MultiLora(self.model, config.max_lora_rank)
        self._in_memory: OrderedDict[Adapter, None] = OrderedDict()
        self._rng = random.Random(config.seed)
        self.waiting: list[Request] = []
        self.running: list[Request] = []
        self.counts: Counter[str] = Counter()

    def load(self, name: str, path: str) -> Adapter:
        adapter = Adapter(name, path)
        self._use(adapter)
        return adapter

    def add(self, request: Request) -> None:
        seed = request.sampling.seed
        request.rng.seed(self._rng.getrandbits(64) if seed is None else seed)
        self.waiting.append(request)

    def generate(self, *requests: Request) -> None:
        """Run these requests to their end, together."""
        for request in requests:
            self.add(request)
        while any(request.finish_reason is None for request in requests):
            self.step()

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """One forward pass. Returns the requests that gained a token."""
        self._retire()
        self._admit()
        if not self.running:
            return []
        self._threads.adjust()
        batch = sorted(self.running, key=lambda request: request.uncomputed)
        for adapter in {request.adapter for request in batch if request.adapter}:
            self._use(adapter)
        rows = self._forward(batch)
        for request, row in zip(batch, rows, strict=True):
            request.computed += request.uncomputed
            if len(row) > 1:
                self._score_prompt(request, row[:-1])
        self._extend(batch, torch.stack([row[-1] for row in rows]))
        self._retire()
        torch_quirks.release_spare_memory(self.config.device)
        return batch

    def _forward(self, batch: list[Request]) -> Sequence[torch.Tensor]:
        """Each request's logits: of its last token, or of all its tokens if its prompt is to be scored."""
        ids: list[int] = []
        positions: list[int] = []
        kept: list[int] = []
        slots, counts, scored = [], [], []
        for request in batch:
            tokens = request.tokens
            ids += tokens[request.computed :]
            positions += range(request.computed, len(tokens))
            slots.append(request.slots[: len(tokens)])
            counts.append(request.uncomputed)
            scores_prompt = request.sampling.prompt_logprobs and not request.output
            scored.append(request.uncomputed if scores_prompt else 1)
            kept += range(len(ids) - scored[-1], len(ids))
        self._lora.select([request.adapter for request in batch], counts)
        self._cache.plan(slots, counts)

        device = self.config.device
        with self._cache.in_use():
            output = self.model(
                torch.tensor([ids]).to(device),
                position_ids=torch.tensor([positions]).to(device),
                logits_to_keep=torch.tensor(kept).to(device),
                use_cache=False,
            )
        return output.logits[0].float().split(scored)

    def close(self) -> None:
        """Give back the threads and a GPU's memory, in a process that goes on to other work."""
        self._threads.restore()
        if self.config.device != "cpu":
            self.model.to("meta")
            self._cache = attention.PagedCache(0)
            torch.get_device_module(self.config.device).empty_cache()

    def reset_prefix_cache(self, preempt: bool = False) -> bool:
        self._retire()
        if preempt:  # running requests go back in the queue and recompute all their tokens
            for request in self.running:
                self.pool.release(request.blocks)
            self.counts["num_preemptions"] += len(self.running)
            self.waiting, self.running = self.running + self.waiting, []
        return self.pool.reset()

    def _use(self, adapter: Adapter) -> None:
        # An evicted adapter is read again from its folder. If that is gone the step raises, as vLLM's does.
        if adapter.weights is None:
            self._lora.read(adapter)
        self._in_memory[adapter] = None
        self._in_memory.move_to_end(adapter)
        if (excess := len(self._in_memory) - max(self.config.max_cpu_loras, self.config.max_loras)) > 0:
            in_batch = {request.adapter for request in self.running} | {adapter}
            for oldest in [a for a in self._in_memory if a not in in_batch][:excess]:
                del self._in_memory[oldest]
                oldest.weights = None

    def _admit(self) -> None:
        adapters = {request.adapter for request in self.running}
        budget = PREFILL_TOKENS_PER_STEP if self.config.device == "cpu" else _PREFILL_TOKENS_ON_A_GPU
        for request in list(self.waiting):
            if budget <= 0 or len(self.running) == self.config.max_num_seqs:
                break
            if len({*adapters, request.adapter} - {None}) > self.config.max_loras:
                continue
            tokens = request.tokens
            # The last token is always computed, since its logits are needed; so is all of a prompt to be scored.
            reusable = [] if request.sampling.prompt_logprobs else tokens[:-1]
            found = self.pool.allocate(request.namespace, reusable, len(request.prompt) + request.sampling.max_tokens)
            if found is None:
                break
            request.blocks, request.computed = found
            size = self.pool.size
            request.slots = (torch.tensor(request.blocks)[:, None] * size + torch.arange(size)).flatten()
            # Published before the pass: a layer writes all new keys before it reads any, so one batch can share them.
            self.pool.publish(request.namespace, tokens, request.blocks)
            if not request.output:
                request.cached_tokens = request.computed
                self.counts["prefix_cache_hits"] += request.computed
                self.counts.update(prompt_tokens=len(tokens), prefix_cache_queries=len(tokens))
            budget -= len(tokens) - request.computed
            self.waiting.remove(request)
            self.running.append(request)
            adapters.add(request.adapter)

    def _score_prompt(self, request: Request, logits: torch.Tensor) -> None:
        logprobs = logits.log_softmax(-1)
        actual = logprobs.gather(1, torch.tensor(request.prompt[1:], device=logits.device)[:, None])
        request.prompt_logprobs = list(zip(actual[:, 0].tolist(), (logprobs >= actual).sum(1).tolist(), strict=True))

    def _extend(self, batch: list[Request], logits: torch.Tensor) -> None:
        tokens, logprobs = sample(logits, [r.sampling for r in batch], [r.rng.random() for r in batch])
        if self.config.logprobs_mode == "raw_logprobs":
            logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
        top = logprobs.topk(max(r.sampling.logprobs for r in batch))
        top_ids, top_values = top.indices.tolist(), top.values.clamp(min=-9999).tolist()  # JSON has no infinity
        for i, (request, token) in enumerate(zip(batch, tokens.tolist(), strict=True)):
            s = request.sampling
            likeliest = dict(zip(top_ids[i][: s.logprobs], top_values[i], strict=False))
            request.logprobs.append({token: chosen[i], **likeliest})
            request.output.append(token)
            if token in s.stop_token_ids or (token in self._eos and not s.ignore_eos):
                request.finish_reason = "stop"
            elif len(request.output) == s.max_tokens:
                request.finish_reason = "length"
        self.counts["generation_tokens"] += len(batch)

    def _retire(self) -> None:
        for request in self.running:
            if request.finish_reason:
                self.pool.publish(request.namespace, request.tokens[: request.computed], request.blocks)
                self.pool.release(request.blocks)
        self.running = [request for request in self.running if not request.finish_reason]
        self.waiting = [request for request in self.waiting if not request.finish_reason]
