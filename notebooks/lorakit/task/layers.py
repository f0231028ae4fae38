"""Which of a model's layers can be adapted, from its configuration alone."""

from typing import Any


def _skeleton(config: Any) -> Any:
    """The model that TRL will load, with no weights."""
    import torch
    import transformers

    known = [name for name in config.architectures or [] if hasattr(transformers, name)]
    with torch.device("meta"):
        return (
            getattr(transformers, known[0])(config) if known else transformers.AutoModelForCausalLM.from_config(config)
        )


def text_model_name(model: str) -> str:
    """Where the text model lies in one that also sees images. Empty for a model of text alone."""
    from transformers import AutoConfig, PreTrainedModel

    config = AutoConfig.from_pretrained(model)
    if config.get_text_config() is config:
        return ""
    whole = _skeleton(config)
    parts = ((name, part) for name, part in whole.named_modules() if name and isinstance(part, PreTrainedModel))
    return next(name for name, part in parts if part.config is whole.config.get_text_config())


def adaptable_layers(model: str) -> list[str]:
    """The full names of the text model's linear layers, without the output head."""
    return list(layer_shapes(model))


def layer_shapes(model: str) -> dict[str, tuple[int, int]]:
    """Each adaptable layer's numbers of inputs and outputs."""
    import torch
    from transformers import AutoConfig
    from transformers.pytorch_utils import Conv1D

    whole, inside = _skeleton(AutoConfig.from_pretrained(model)), text_model_name(model)
    head = whole.get_output_embeddings()
    shapes = {}
    for name, part in whole.named_modules():
        if isinstance(part, torch.nn.Linear | Conv1D) and part is not head and name.startswith(inside):
            rows, columns = part.weight.shape
            shapes[name] = (rows, columns) if isinstance(part, Conv1D) else (columns, rows)
    return shapes
