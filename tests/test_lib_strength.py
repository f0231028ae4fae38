"""The estimate of an adapter's strength, against the arithmetic on real files."""

import pytest
import torch
from safetensors.torch import save_file

from lorasync.sync.strength import strength


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("rank", "size"), [(1, 0.0), (1, 0.001), (8, 0.05)])
def test_it_is_the_size_of_what_the_layers_add(tmp_path, dtype, rank, size):
    torch.manual_seed(0)
    tensors, squares = {}, 0.0
    for layer in range(20):
        a, b = torch.randn(rank, 300) / 30, torch.randn(200, rank) * size
        tensors |= {f"{layer}.lora_A.weight": a.to(dtype), f"{layer}.lora_B.weight": b.to(dtype)}
        squares += (2 / rank * b @ a @ torch.randn(300, 500)).square().mean().item()
    save_file(tensors, tmp_path / "adapter_model.safetensors", metadata={"format": "pt"})
    (tmp_path / "adapter_config.json").write_text(f'{{"r": {rank}, "lora_alpha": 2}}')
    assert strength(tmp_path) == pytest.approx(squares**0.5, rel=0.15)
