"""An adapter as a result: its two files, a model card that says only what the run's records say, and a seal."""

import itertools
import json
import re
import shutil
from pathlib import Path
from typing import Any

from .. import runfolder
from ..recipe import CODE_KEYS, PATH_KEYS, Recipe
from ..trl_fields import SAMPLING
from .data import ASK_FOR_BOX

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# A card is made to be uploaded, and these name the user's own machines and accounts.
PRIVATE_KEYS = {"replica_urls", "replica_token_env", "namespace", "bucket", "trackio", "vllm_args"}
_ONE_TURN = "print(tokenizer.decode(reply()[0], skip_special_tokens=True))"
_WITH_TOOLS = """from trl import chat_template_utils as templates
if not getattr(tokenizer, "response_template", None):
    templates.add_response_schema(tokenizer)
if not templates.is_chat_template_prefix_preserving(tokenizer):
    tokenizer.chat_template = templates.get_training_chat_template(tokenizer)
while messages[-1]["role"] != "assistant":
    ids, prompt = reply(TOOLS)
    messages.append(templates.parse_response(tokenizer, ids, prefix=prompt))
    for call in [each["function"] for each in messages[-1].get("tool_calls") or []]:
        tool = next(tool for tool in TOOLS if tool.__name__ == call["name"])
        messages.append({"role": "tool", "name": call["name"], "content": str(tool(**call["arguments"]))})
print(messages[-1]["content"])"""


def seal_adapter(source: Path, target: Path, step: int) -> None:
    """Make `target`, a folder of a run, from the adapter in `source`."""
    staged = target.with_name(f".{target.name}.tmp")
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir()
    for name in ADAPTER_FILES:
        shutil.copyfile(source / name, staged / name)
    runfolder.write_text(staged / "README.md", model_card(target.parent, step))
    runfolder.seal(staged)
    shutil.rmtree(target, ignore_errors=True)
    staged.rename(target)


def model_card(out: Path, step: int) -> str:
    run = runfolder.read_run(out)
    recipe = Recipe(**run["recipe"])
    settings = recipe.model_dump(exclude=PRIVATE_KEYS, exclude_defaults=True)
    settings |= {key: _without_folders(settings[key]) for key in settings.keys() & {*PATH_KEYS, *CODE_KEYS}}
    as_toml = "\n".join(f"{key} = {_as_toml(value)}" for key, value in settings.items())
    on_the_hub = not Path(recipe.model_source).is_absolute()
    base_model = f"base_model: {json.dumps(recipe.model)}\n" if on_the_hub else ""
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    parts = [
        f"---\n{base_model}library_name: peft\npipeline_tag: text-generation\ntags: [lora, grpo, trl]\n---",
        f"# A rank-{recipe.rank} LoRA adapter for {_named(recipe.model)}",
        f"This is the adapter after step {step} of {recipe.steps} of async GRPO on {_named(recipe.dataset)} "
        f"({run['problems']['kept']:,} problems), with the reward {_named(*recipe.rewards or [recipe.environment])}.",
        "## Scores",
        "\n".join(_scores(out, run, step, _named(recipe.eval_dataset))),
        "## How to use it",
        "This prompts and samples as a held-out score does. `THIS_ADAPTER` is this folder or its name on the Hub, "
        "and `QUESTION` a prompt as the data set has them.",
        not on_the_hub and "`BASE_MODEL` is the base model's folder: it is not on the Hub.",
        recipe.tools and f"`TOOLS` is a list of the functions in {_named(*recipe.tool_sources)}.",
        recipe.environment
        and f"Put the tools of {_named(recipe.environment)} in `TOOLS`, and what its `reset` "
        "returns at the end of the last message.",
        _example(out, recipe, recipe.model if on_the_hub else "BASE_MODEL"),
        "## Recipe",
        f"It was trained with {versions}. These settings differ from lorasync's defaults:",
        f"```toml\n{as_toml}\n```\n",
    ]
    return "\n\n".join(part for part in parts if isinstance(part, str) and part)


def _example(out: Path, recipe: Recipe, base: str) -> str:
    """Of the data it shows only the messages that the prompts have in common, such as a system prompt."""
    prompts = [row["prompt"] for row in itertools.islice(runfolder.each_row(out / runfolder.PROBLEMS), 100)]
    *opening, question = prompts[0]
    messages = [message for message in opening if all(message in prompt for prompt in prompts)]
    suffix = ASK_FOR_BOX if question["content"].endswith(ASK_FOR_BOX) else ""
    messages.append({"role": "user", "content": "QUESTION" + (recipe.prompt_suffix or suffix)})
    sampling = SAMPLING | recipe.sampling  # all of them, or the model's own defaults would apply
    sampling |= {"do_sample": True, "temperature": recipe.held_out.temperature, "top_k": max(0, sampling["top_k"])}
    if not sampling["temperature"]:
        sampling = {"do_sample": False, "repetition_penalty": sampling["repetition_penalty"]}
    return f"""```python
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({json.dumps(base)})
base = AutoModelForCausalLM.from_pretrained({json.dumps(base)}, dtype="float32")
model = PeftModel.from_pretrained(base, "THIS_ADAPTER")
messages = {messages!r}
options = {recipe.template_options!r}
sampling = {sampling | {"max_new_tokens": recipe.max_tokens}!r}

def reply(tools=None):
    prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False, **options)
    ids = model.generate(torch.tensor([prompt]), stop_strings=tokenizer.eos_token, tokenizer=tokenizer, **sampling)
    return ids[0, len(prompt) :].tolist(), prompt

{_WITH_TOOLS if recipe.has_tools else _ONE_TURN}
```"""


def _scores(out: Path, run: dict[str, Any], step: int, held_out: str) -> list[str]:
    rows = {row["step"]: row for row in runfolder.read_rows(out / runfolder.EVAL)}
    if step not in rows:
        return ["This adapter has not been scored on held-out problems."]
    own = rows[step]
    most, shared = f"pass@{own['samples']}", run["held_out"]["also_in_training"]
    is_best = own["reward"] == max(row["reward"] for row in rows.values())
    lines = [
        f"Measured on {own['problems']:,} held-out problems of {held_out}, with eval_samples={own['samples']} at "
        f"temperature {own['temperature']:g}. {shared:,} of them are in the training set too."
        + (" The best of several scores is a little too high, by luck." if is_best else ""),
        "",
        f"| | Mean reward | Standard error | {most} | Tokens | Cut off |",
        "|---|---|---|---|---|---|",
    ]
    at_first = "The adapter that it started from" if run["recipe"].get("init_adapter") else "The base model"
    for label, row in ((at_first, rows.get(0)), ("This adapter", own)):
        if row:
            error = "" if row["reward_se"] is None else f"{row['reward_se']:.3f}"
            cells = [f"{row['reward']:.3f}", error, f"{row[most]:.3f}", f"{row['length']:.0f}", f"{row['cut_off']:.0%}"]
            lines.append(f"| {label} | {' | '.join(cells)} |")
    return lines


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _named(*sources: str) -> str:
    """As Markdown code, on one line and inside more backticks than it holds in a row, so that it stays text."""
    names = " ".join(", ".join(map(_without_folders, sources)).split())
    fence = "`" + max(re.findall("`+", names), default="")
    return f"{fence} {names} {fence}" if "`" in names else f"`{names}`"


def _without_folders(source: Any) -> Any:
    if isinstance(source, list):
        return [_without_folders(each) for each in source]
    return Path(source).name if Path(source).is_absolute() else source
