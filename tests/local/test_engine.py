import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from lorakit import products
from lorakit.local import toy
from lorakit.local.engine.blocks import BlockPool
from lorakit.local.engine.core import Engine, EngineConfig, Request
from lorakit.local.engine.sampling import Sampling, sample
from support.adapters import logprobs_of, random_adapter, toy_prompts


def engine(model=toy.MODEL, **flags):
    return Engine(EngineConfig(str(model), **{"max_loras": 4, "logprobs_mode": "processed_logprobs"} | flags))


def assert_matches(policy, request):
    reported = [row[token] for row, token in zip(request.logprobs, request.output, strict=True)]
    expected = logprobs_of(policy, request.prompt, request.output, request.sampling.temperature)
    assert reported == pytest.approx(expected, abs=1e-4)


@pytest.fixture(params=["toy", "grouped heads, biases and a window"])
def model(request, tmp_path):
    if request.param == "toy":
        return toy.MODEL
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    window = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    config = Qwen2Config(vocab_size=259, num_key_value_heads=2, initializer_range=0.2, **shape, **window)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    AutoTokenizer.from_pretrained(toy.MODEL).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_logprobs_match_peft_cold_and_warm_with_adapters_mixed(model, tmp_path):
    served = engine(model)
    policies = {None: AutoModelForCausalLM.from_pretrained(model)}
    for seed, options in enumerate([{}, {}, {"rank": 4}, {"targets": ["q_proj", "down_proj"]}]):
        policy = random_adapter(tmp_path / str(seed), seed, model=model, **options)
        policies[served.load(f"v{seed}", str(tmp_path / str(seed)))] = policy
    prompts = [prompt[: 76 - 5 * i] for i, prompt in enumerate(toy_prompts(3))]
    for cached in ([0, 48, 48], [64, 64, 64]):
        requests = [
            Request(p, Sampling(30, t), a) for a in policies for p, t in zip(prompts, (1, 0.7, 1.3), strict=True)
        ]
        served.generate(*requests)
        assert [request.cached_tokens for request in requests] == cached * len(policies)
        for request in requests:
            assert_matches(policies[request.adapter], request)


def test_with_blocks_of_one_a_group_computes_its_prompt_once_and_onednn_changes_no_probability(tmp_path, monkeypatch):
    monkeypatch.setattr(products, "LEAST_WEIGHTS", 0)
    served, policy, (prompt,) = engine(block_size=1), random_adapter(tmp_path, seed=0), toy_prompts(1)
    adapter = served.load("v1", str(tmp_path))
    group = [Request(prompt, Sampling(20), adapter) for _ in range(4)]
    served.generate(*group)
    assert [request.cached_tokens for request in group] == [0] + [len(prompt) - 1] * 3
    for request in group:
        assert_matches(policy, request)


def test_the_highest_draw_never_picks_a_token_that_was_filtered_out():
    tokens, _ = sample(torch.tensor([[2.0, 1.0, 0.0]]), [Sampling(top_k=2)], [1 - 1e-12])
    assert tokens.tolist() == [1]


def test_a_cache_hit_is_not_computed_again():
    served, (prompt,) = engine(), toy_prompts(1)
    widths = []
    served.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: widths.append(ids[0].shape[1]))
    for _ in range(2):
        served.generate(Request(prompt, Sampling(1)))
    assert widths == [76, 12]


def test_requests_share_forward_passes():
    served = engine()
    for prompt in toy_prompts(6):
        served.add(Request(prompt, Sampling(8)))
    assert [len(served.step()) for _ in range(9)] == [6] * 8 + [0]


def test_results_survive_a_full_cache_and_preemption():
    served, base = (
        engine(num_gpu_blocks_override=12, max_model_len=128),
        AutoModelForCausalLM.from_pretrained(toy.MODEL),
    )
    requests = [Request(prompt, Sampling(20)) for prompt in toy_prompts(8)]
    for request in requests:
        served.add(request)
    for _ in range(5):
        served.step()
    assert served.waiting and not served.reset_prefix_cache()
    assert served.reset_prefix_cache(preempt=True)
    while served.step():
        pass
    for request in requests:
        assert len(request.output) == 20
        assert_matches(base, request)
    assert served.pool.usage == 0


def test_a_further_adapter_waits_for_a_slot_and_an_evicted_one_is_read_again(tmp_path):
    served, (prompt,) = engine(max_loras=1), toy_prompts(1)
    policies = [random_adapter(tmp_path / name, seed) for seed, name in enumerate("ab")]
    requests = [Request(prompt, Sampling(3), served.load(name, str(tmp_path / name))) for name in "ab"]
    for request in requests:
        served.add(request)
    assert [served.step() for _ in range(6)] == [requests[:1]] * 3 + [requests[1:]] * 3
    for policy, request in zip(policies, requests, strict=True):
        assert_matches(policy, request)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(FileNotFoundError):
        served.generate(Request(prompt, Sampling(1), requests[0].adapter))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.6}, [0.625, 0.375, 0]),
        ({"min_p": 0.7}, [1, 0, 0]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
    ],
)
def test_tokens_are_drawn_from_the_reported_distribution(settings, expected):
    draws = [(i + 0.5) / 1000 for i in range(1000)]
    tokens, logprobs = sample(torch.tensor([[0.5, 0.3, 0.2]] * 1000).log(), [Sampling(**settings)] * 1000, draws)
    counts = Counter(tokens.tolist())
    assert [counts[token] / 1000 for token in range(3)] == pytest.approx(expected, abs=0.002)
    assert logprobs[0].exp().tolist() == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=8), st.booleans()), max_size=30))
def test_a_block_reported_as_cached_holds_that_prefix(traffic):
    pool, contents, held = BlockPool(count=8, size=2), {}, []
    for tokens, release_oldest in traffic:
        if found := pool.allocate(None, tokens, len(tokens)):
            blocks, cached = found
            for index, block in enumerate(blocks):
                if 2 * index < cached:
                    assert contents[block] == tokens[: 2 * index + 2]
                else:
                    assert not any(block in others for others in held)
                    contents[block] = tokens[: 2 * index + 2]
            pool.publish(None, tokens, blocks)
            held.append(blocks)
        if release_oldest and held:
            pool.release(held.pop(0))
