"""The fast step against TRL's own, on the CPU. Its speed belongs to tests/benchmarks/step.py."""

import pytest
import torch
from accelerate.state import AcceleratorState
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from transformers import AutoConfig

from lorakit.train import frozen_head
from lorakit.train.fast_step import MODEL_TYPES, skip_zero_advantages, speed_up
from support.bare_trainer import bare_trainer, gradient, logprobs, on_policy, packed_row, ready, relative_error

VOCABULARY = 300
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen_head, "HEAD_TOKENS", 50)
    torch.compiler.reset()
    counters.clear()

    def make(backend=None, model_type="qwen2", fsdp=False, **settings):
        AcceleratorState._reset_state(reset_partial_state=True)
        config = AutoConfig.for_model(
            model_type, **SHAPE, num_hidden_layers=3, vocab_size=VOCABULARY, initializer_range=0.1
        )
        trainer = bare_trainer(config, tmp_path, **settings)
        if backend:
            speed_up(trainer.model, trainer.temperature, backend=backend)
        if fsdp and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
        return ready(trainer, fsdp)

    yield make
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    AcceleratorState._reset_state(reset_partial_state=True)


def row(seed, tokens=200, zero_share=0.0):
    return packed_row(seed, tokens, VOCABULARY, 25, zero_share)


@pytest.mark.parametrize(
    "settings",
    [
        *({"model_type": name, "attention": "sdpa"} for name in MODEL_TYPES),
        {"temperature": 0.7, "activation_checkpointing": True},
    ],
    ids=str,
)
def test_it_equals_trls_step_in_float32(make, settings):
    theirs = make(**settings)
    sample = on_policy(theirs, row(0))
    sample["old_log_probs"] += torch.linspace(-0.4, 0.4, sample["input_ids"].numel())  # so that some are clipped
    expected, (loss, wanted) = logprobs(theirs, sample), gradient(theirs, sample)
    with torch.compiler.set_stance("force_eager"):
        ours = make("eager", **settings)
        torch.testing.assert_close(logprobs(ours, sample), expected, atol=1e-4, rtol=0)
        our_loss, got = gradient(ours, sample)
    assert our_loss == pytest.approx(loss, abs=1e-5) and relative_error(got, wanted) < 1e-4
    assert 0 < ours._metrics["train"]["clip_ratio/region_mean"][0] < 1


@pytest.mark.slow
@inductor_config.patch({"cpp.vec_isa_ok": False, "compile_threads": 1})  # vector kernels take minutes to build
@pytest.mark.parametrize(("backend", "fsdp"), [("aot_eager", False), ("inductor", True)])
def test_compiled_in_bfloat16_it_is_as_close_as_trl_and_compiles_once(make, backend, fsdp):
    exact = make()
    rows = [on_policy(exact, row(seed, tokens)) for seed, tokens in enumerate([200, 131, 64, 330, 52])]
    truths = [(logprobs(exact, each)[0], gradient(exact, each)[1]) for each in rows]

    def errors(trainer):
        measured, graphs = [], []
        for each, (true_logprobs, true_gradient) in zip(rows, truths, strict=True):
            off = (logprobs(trainer, each)[0] - true_logprobs).abs().mean()
            measured.append([off, relative_error(gradient(trainer, each)[1], true_gradient)])
            graphs.append(counters["stats"]["unique_graphs"])
        return torch.tensor(measured).mean(0), graphs

    theirs, _ = errors(make(bf16=True, fsdp=fsdp))
    ours, graphs = errors(make(backend, bf16=True, fsdp=fsdp))
    assert (theirs > 1e-3).all() and (ours < 1.25 * theirs).all()
    assert graphs[0] == graphs[-1] > 0 and not counters["graph_break"]


@pytest.mark.parametrize("zero_share", [0.5, 1.0])
def test_skipping_keeps_the_loss_and_the_gradient(make, zero_share):
    trainer = make()
    sample = on_policy(trainer, row(1, zero_share=zero_share))
    loss, wanted = gradient(trainer, sample)
    lengths = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: lengths.append(ids[0].numel()))
    skip_zero_advantages(trainer)
    our_loss, got = gradient(trainer, sample)
    assert our_loss == pytest.approx(loss, abs=1e-6) and bool(wanted.any()) == (zero_share < 1)
    torch.testing.assert_close(got, wanted, atol=1e-6, rtol=1e-4)
    ((skipped, tokens),) = trainer._metrics["train"]["batch/skipped_token_frac"]
    assert 0 < skipped == tokens - lengths[0] and trainer._metrics["train"]["ratio"][-1] == pytest.approx(1)


def test_an_unknown_architecture_is_refused(make):
    with pytest.raises(ValueError, match="not gemma"):
        make("eager", model_type="gemma")


def test_checkpointing_saves_memory_with_the_fast_step_too(make):
    def saved_bytes(**settings):
        trainer, sizes = make("eager", **settings), []

        def keep(tensor):
            sizes.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            gradient(trainer, row(0))
        return sum(sizes)

    with torch.compiler.set_stance("force_eager"):
        assert saved_bytes(activation_checkpointing=True) < saved_bytes() / 5
