"""Reads PEFT adapters, failing in vLLM's words, and applies several of them within one batch."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


@dataclass(eq=False)
class Adapter:
    """One load of a name. `weights` maps a layer to A and the scaled B; it is None once evicted."""

    name: str
    path: str
    weights: dict[str, tuple[Tensor, Tensor]] | None = None


class MultiLora:
    """Adds each token's own adapter to every linear layer of a model.

    The batch's adapters are stacked along the rank axis, and a 0/1 matrix lets a token use only its own ranks:
    y += ((x Aᵀ) * mine) Bᵀ. That is two small products a layer, however many adapters there are.
    """

    def __init__(self, model: Any, max_rank: int) -> None:
        self.max_rank = max_rank
        head = model.get_output_embeddings()
        self._layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not head
        }
        self._active: list[Adapter] = []
        self._stacked: dict[str, tuple[tuple[int, ...], Tensor, Tensor]] = {}  # each rank's owner, Aᵀ and Bᵀ
        self._mine: dict[tuple[int, ...], Tensor] = {}  # by the ranks' owners, which most layers have in common
        self._like = next(model.parameters())  # for its device and type
        for name, layer in self._layers.items():
            layer.register_forward_hook(partial(self._add_update, name))

    def select(self, adapters: Sequence[Adapter | None], token_counts: Sequence[int]) -> None:
        """Say which adapter each run of tokens in the next forward pass uses."""
        active = [adapter for adapter in dict.fromkeys(adapters) if adapter]
        if set(active) != set(self._active):
            self._active, self._stacked = active, {}
            for name in self._layers:
                self._stack(name)
        owners = torch.tensor([self._active.index(adapter) if adapter else -1 for adapter in adapters])
        owners = owners.repeat_interleave(torch.tensor(token_counts))[:, None]
        layouts = {owner_of_rank for owner_of_rank, _, _ in self._stacked.values()}
        self._mine = {layout: (owners == torch.tensor(layout)).to(self._like) for layout in layouts}

    def _stack(self, layer: str) -> None:
        owner_of_rank: list[int] = []
        all_a, all_b = [], []
        for owner, adapter in enumerate(self._active):
            if adapter.weights and layer in adapter.weights:
                a, b = adapter.weights[layer]
                owner_of_rank += [owner] * len(a)
                all_a.append(a)
                all_b.append(b)
        if owner_of_rank:
            self._stacked[layer] = (tuple(owner_of_rank), torch.cat(all_a).T, torch.cat(all_b, dim=1).T)

    def _add_update(self, name: str, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if name not in self._stacked:
            return output
        owner_of_rank, a, b = self._stacked[name]
        by_rank = inputs[0].flatten(0, -2) @ a
        output.view(len(by_rank), -1).addmm_(by_rank.mul_(self._mine[owner_of_rank]), b)
        return output

    def read(self, adapter: Adapter) -> None:
        """Fill `adapter.weights` from its folder. FileNotFoundError means there is no adapter there at all."""
        folder = Path(adapter.path)
        config = json.loads((folder / "adapter_config.json").read_text())
        self._check(config)
        if not (folder / "adapter_model.safetensors").is_file():
            raise ValueError(f"{folder} doesn't contain tensors")
        tensors = load((folder / "adapter_model.safetensors").read_bytes())
        names = {key: key.removeprefix("base_model.model.").rsplit(".lora_", 1)[0] for key in tensors}
        known = {name.rsplit(".", 1)[-1] for name in self._layers}
        if unknown := sorted({name for name in names.values() if name.rsplit(".", 1)[-1] not in known}):
            raise ValueError(f"While loading {folder}, expected target modules in {known} but received {unknown}.")
        scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
        weights = {}
        # As in vLLM, known layer names under a wrong prefix load without complaint and do nothing.
        for key, name in names.items():
            if ".lora_A." in key and (layer := self._layers.get(name)):
                a, b = tensors[key], tensors[key.replace(".lora_A.", ".lora_B.")]
                weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
                if (len(b), a.shape[1]) != weight.shape:
                    raise ValueError(f"The size of the adapter's {name} must match the size of the model's.")
                weights[name] = (a.to(layer.weight), (b * scale).to(layer.weight))
        adapter.weights = weights

    def _check(self, config: dict) -> None:
        if missing := {"r", "lora_alpha", "target_modules"} - set(config):
            raise ValueError(f"Missing required configuration fields: {missing}")
        if config.get("modules_to_save"):
            raise ValueError("vLLM only supports modules_to_save being None.")
        if config.get("use_dora"):
            raise ValueError("vLLM does not yet support DoRA.")
        if config["r"] > self.max_rank:
            raise ValueError(f"LoRA rank {config['r']} is greater than max_lora_rank {self.max_rank}.")
        if config.get("bias", "none") != "none":
            raise ValueError("Adapter bias is not supported.")
