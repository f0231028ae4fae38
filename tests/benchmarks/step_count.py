"""A profile of TRL 1.14.2's step that needs no GPU: every operation on one packed row, with its FLOPs and bytes.

The tensors are on PyTorch's `meta` device, in bfloat16 as under FSDP2. Attention's own kernel is left out.
"""

from collections import Counter

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, Qwen2Config
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from trl.trainer.utils import _ChunkedLogProbFunction

from support.bare_trainer import QWEN
from support.results import save

TOKENS, TRAINED = 15_565, 13_675  # a row of the published run 5: 95% of 16,384, and that less its 14 prompts
MOVES_NOTHING = ("empty", "_unsafe_view")


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.totals = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        if name in ("mm", "addmm") and min(*args[-2].shape, args[-1].shape[1]) > 1:  # at rank 1, memory is the limit
            self.totals[f"{str(result.dtype).removeprefix('torch.')}_flops"] += 2 * args[-2].numel() * result.shape[1]
        elif not function.is_view and name not in MOVES_NOTHING:
            touched = tensors[1:] if name in ("copy_", "index", "index_put_") else tensors
            touched = touched[:-1] if name == "index_put_" else touched
            self.totals["other_bytes"] += sum(each.numel() * each.element_size() for each in touched)
        return result


def counted(forward, times=1):
    with Count() as there:
        output = forward()
    with Count() as back:
        output.backward(torch.empty_like(output))
    return {way: {key: times * n for key, n in c.totals.items()} for way, c in (("forward", there), ("backward", back))}


class NoAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *heads):
        ctx.save_for_backward(*heads)
        return torch.empty(heads[0].transpose(1, 2).shape)

    @staticmethod
    def backward(ctx, _):
        return tuple(map(torch.empty_like, ctx.saved_tensors))


if __name__ == "__main__":
    torch.set_default_device("meta")
    torch.set_default_dtype(torch.bfloat16)
    torch.is_autocast_enabled = lambda _=None: False  # TRL asks, and it raises for this device
    AttentionInterface.register("none", lambda _, q, k, v, *__, **___: (NoAttention.apply(q, k, v), None))
    config = Qwen2Config(**QWEN, attn_implementation="none")
    layer = inject_adapter_in_model(LoraConfig(r=1, target_modules=r".*_proj"), Qwen2DecoderLayer(config, 0))
    hidden, angles = torch.empty(1, TOKENS, config.hidden_size, requires_grad=True), torch.empty(1, TOKENS, 128)
    last, head = torch.empty(TRAINED, config.hidden_size, requires_grad=True), torch.empty(config.vocab_size, 1536)
    targets = torch.zeros(TRAINED, dtype=torch.long)
    parts = {
        "layers": counted(lambda: layer(hidden, position_embeddings=(angles, angles)), config.num_hidden_layers),
        "head": counted(lambda: _ChunkedLogProbFunction.apply(last, head, None, targets, 1.0, 8192)[0]),
    }
    print(parts)
    save("step-count", {"row_tokens": TOKENS, **parts})
