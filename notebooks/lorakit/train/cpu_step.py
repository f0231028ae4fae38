"""TRL's training step with less work, for float32 on a CPU. The loss and the gradients stay the same."""

import functools
from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from ..products import use_onednn
from . import frozen_head

HEAD_TOKENS = 128  # scored at a time. With SmolLM2's vocabulary their logits take 25 MB


def speed_up_on_a_cpu(model: Any, temperature: float) -> None:
    """Give TRL's PEFT model faster products, leaner LoRA layers and, if its head is a plain one, a cheaper head."""
    speed_up_layers(model)
    causal = model.get_base_model()
    if frozen_head.is_plain(causal):
        frozen_head.install(causal, temperature, frozen_head.score, HEAD_TOKENS)


def speed_up_layers(model: Any) -> None:
    """For a PEFT model whose one adapter is always on, and has no dropout."""
    use_onednn(model)
    for layer in model.modules():
        if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear:
            vars(layer)["forward"] = functools.partial(_adapted, layer)


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """PEFT makes the update, scales it and adds it, and each of the three writes a tensor of the output's size."""
    (name,) = layer.active_adapters
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    rows = inputs.flatten(0, -2)
    output = layer.base_layer(rows).addmm_(rows @ a.T, b.T, alpha=layer.scaling[name])
    return output.unflatten(0, inputs.shape[:-1])
