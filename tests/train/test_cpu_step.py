"""The CPU's faster step against TRL's own, with oneDNN and without."""

from copy import deepcopy

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoConfig

from lorakit import products
from lorakit.train import cpu_step, frozen_head
from support.bare_trainer import bare_trainer, gradient, logprobs, on_policy, packed_row, ready, relative_error

VOCABULARY = 300
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@pytest.fixture(params=["oneDNN", "plain"])
def uses_onednn(request, monkeypatch):
    if request.param == "oneDNN" and not products.has_onednn():
        pytest.skip("this CPU has no oneDNN")
    monkeypatch.setattr(products, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(products, "has_onednn", lambda: request.param == "oneDNN")
    monkeypatch.setattr(cpu_step, "HEAD_TOKENS", 50)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield request.param == "oneDNN"
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("model_type", "settings", "has_a_plain_head"),
    [
        ("llama", {}, True),
        ("qwen2", {"temperature": 0.7, "activation_checkpointing": True}, True),  # its layers have biases
        ("gemma2", {}, False),  # it caps its logits
        ("phi", {}, False),  # its head has a bias
    ],
)
def test_probabilities_and_gradients_equal_trls(tmp_path, uses_onednn, model_type, settings, has_a_plain_head):
    config = AutoConfig.for_model(
        model_type, **SHAPE, num_hidden_layers=2, vocab_size=VOCABULARY, initializer_range=0.1
    )
    theirs, ours = (bare_trainer(deepcopy(config), tmp_path, attention="eager", **settings) for _ in range(2))
    cpu_step.speed_up_on_a_cpu(ours.model, ours.temperature)
    assert frozen_head.is_plain(ours.model.get_base_model()) == has_a_plain_head
    theirs, ours = ready(theirs), ready(ours)

    row = on_policy(theirs, packed_row(0, 200, VOCABULARY, 25))
    row["old_log_probs"] += torch.linspace(-0.4, 0.4, row["input_ids"].numel())  # so that some are clipped
    torch.testing.assert_close(logprobs(ours, row), logprobs(theirs, row), atol=1e-4, rtol=0)
    with torch.profiler.profile() as profile:
        our_loss, our_gradient = gradient(ours, row)
    their_loss, their_gradient = gradient(theirs, row)
    assert our_loss == pytest.approx(their_loss, abs=1e-5)
    assert relative_error(our_gradient, their_gradient) < 1e-4
    assert any("mkldnn" in event.key for event in profile.key_averages()) == uses_onednn


@pytest.mark.parametrize("most_packed_gb", [0, 1])
@pytest.mark.parametrize("shape", [(0, 8), (5, 8), (300, 8), (2, 3, 8), (8,)])
def test_a_layer_gives_what_it_gave_for_any_shape_of_input(uses_onednn, monkeypatch, shape, most_packed_gb):
    monkeypatch.setattr(products, "MOST_PACKED_GB", most_packed_gb)
    layer = torch.nn.Linear(8, 6).requires_grad_(False)
    rows = torch.randn(*shape, 2)[..., 0]  # not contiguous
    expected, weight = layer(rows), layer.weight.clone()
    products.use_onednn_to_generate(layer)
    torch.testing.assert_close(layer(rows), expected)
    assert layer.weight.equal(weight)
    if uses_onednn:
        assert layer.forward.keywords["weight"].is_mkldnn == bool(most_packed_gb)
