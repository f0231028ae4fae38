"""`share_prompts`: the tokens that samples begin with alike go through the model once."""

import logging
from typing import Any

import numpy as np
import torch

_NO_PARENT = -1
_log = logging.getLogger(__name__)


def share_prompts(trainer: Any, context: int) -> None:
    """Compute only once the tokens that a row's samples begin with alike. With short replies, that is most of them.

    The row becomes a tree, in which each token attends to its ancestors. A model that needs other masks is left alone.
    """
    decoder = trainer.model.get_base_model().model
    config = decoder.config.get_text_config()
    window = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None) or context
    if config._attn_implementation != "sdpa" or window < context or trainer.aux_loss_enabled:
        _log.info("share_prompts is not used: it needs sdpa attention over the whole context, and no router loss.")
        return
    usual_forward = decoder.forward

    def forward(input_ids: torch.Tensor, position_ids: torch.Tensor, **_: Any) -> Any:
        tokens, visible, places = _as_tree(input_ids[0].tolist(), position_ids[0].tolist())
        mask = torch.from_numpy(visible).to(input_ids.device)
        output = usual_forward(
            input_ids=input_ids.new_tensor([tokens]),
            position_ids=mask.sum(-1)[None] - 1,
            attention_mask=mask[None, None],
            use_cache=False,
        )
        output.last_hidden_state = output.last_hidden_state[:, input_ids.new_tensor(places)]
        return output

    decoder.forward = forward


def _as_tree(row: list[int], positions: list[int]) -> tuple[list[int], np.ndarray, list[int]]:
    """The tree's tokens, which of them each one sees, and where in the tree each token of the row is."""
    nodes: dict[tuple[int, int], int] = {}  # by parent and token
    places: list[int] = []
    for token, position, next_position in zip(row, positions, [*positions[1:], 0], strict=True):
        parent = places[-1] if position else _NO_PARENT
        if position and not next_position:  # a sample's last token predicts nothing, so it needs no place of its own
            places.append(parent)
        else:
            places.append(nodes.setdefault((parent, token), len(nodes)))
    visible = np.eye(len(nodes), dtype=bool)
    for (parent, _), node in nodes.items():
        if parent != _NO_PARENT:
            visible[node] |= visible[parent]
    return [token for _, token in nodes], visible, places
