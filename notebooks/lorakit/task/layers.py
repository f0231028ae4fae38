"""Which of a model's layers can be adapted, from its configuration alone."""

from typing import Any


def _skeleton(model: str, revision: str | None = None) -> tuple[Any, str]:
    """The model that TRL will load, with no weights, and the name of its text model."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False)
    known = [name for name in config.architectures or [] if hasattr(transformers, name)]
    build = getattr(transformers, known[0]) if known else transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        whole = build(config)
    parts = ((name, part) for name, part in whole.named_modules() if isinstance(part, transformers.PreTrainedModel))
    return whole, next(name for name, part in parts if part.config is whole.config.get_text_config())


def text_model_name(model: str, revision: str | None = None) -> str:
    """Where the text model lies in one that also sees images. Empty for a model of text alone."""
    return _skeleton(model, revision)[1]


def adaptable_layers(model: str, revision: str | None = None) -> list[str]:
    """The full names of the text model's linear layers, without the output head."""
    return list(layer_shapes(model, revision))


def layer_shapes(model: str, revision: str | None = None) -> dict[str, tuple[int, int]]:
    """Each adaptable layer's numbers of inputs and outputs."""
    import torch
    from transformers.pytorch_utils import Conv1D

    whole, inside = _skeleton(model, revision)
    head = whole.get_output_embeddings()
    shapes = {}
    for name, part in whole.named_modules():
        if isinstance(part, torch.nn.Linear | Conv1D) and part is not head and name.startswith(inside):
            rows, columns = part.weight.shape
            shapes[name] = (rows, columns) if isinstance(part, Conv1D) else (columns, rows)
    return shapes
