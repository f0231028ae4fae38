"""Puts every causal model type of the pinned transformers through the model check, and trains each one that passes.

That run is apart from the check: the toy's problems through the real rollout loop, sampled at another temperature,
and two steps of the real trainer with its first-step comparison. The engine samples. Where the check asks for vLLM,
the model's own forward pass stands in for it.

Types named as arguments are tried again, and the others' results kept.
"""

import json
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import transformers
from peft import PeftModel
from trl.experimental.async_grpo.async_grpo_trainer import RolloutQueueDataset

from lorakit.launch import load_recipe, model_check
from lorakit.task.chat import Turn
from lorakit.train.model import architecture_of
from support import ROOT, one_process
from support.model_types import CAUSAL, config_of, fault_in, save_miniature
from support.results import save

OUTCOMES = ("right", "right_with_vllm", "right_unshared", "refused", "does_not_build", "failed_later")
CURES = {
    "engine": ("right_with_vllm", {"engine": "vllm"}),
    "share_prompts": ("right_unshared", {"share_prompts": False}),
}
RUN = {"steps": 2, "group_size": 2, "micro_batch": 2, "accumulation": 1, "max_tokens": 5, "context": 128}
RUN |= {"temperature": 0.8, "sync": "overlap", "gradient_checkpointing": False}
REWARD = "def score(completion_ids, **_):\n    return list(range(len(completion_ids)))\n"


def plain_replica(recipe, adapter):
    config = transformers.AutoConfig.from_pretrained(recipe.model)
    base = architecture_of(config).from_pretrained(recipe.model, attn_implementation="eager")
    model = PeftModel.from_pretrained(base, adapter).eval()

    @torch.no_grad()
    def take_turn(prompt):
        ids, logprobs = [], []
        for _ in range(recipe.max_tokens):
            logits = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
            each = (logits / recipe.temperature).log_softmax(-1)
            ids.append(each.exp().multinomial(1).item())
            logprobs.append(each[ids[-1]].item())
        return Turn(prompt, ids, logprobs, 0, 1)

    return take_turn


def first_step_of_a_run(config, settings, folder):
    (folder / "reward.py").write_text(REWARD)
    (folder / "problems.jsonl").write_text('{"prompt": "What is 123+456?"}\n{"prompt": "And 7+8?"}\n')
    task = {"dataset": folder / "problems.jsonl", "reward": f"{folder}/reward.py:score"}
    recipe = load_recipe(model=save_miniature(config, folder / "model"), **task, **RUN, **settings)
    with mock.patch.object(model_check, "_measure"):  # it has just been measured
        trainer, loop = one_process.build(recipe, folder / "run")
    adapter = one_process.save_adapter(trainer, folder / "v1")
    replica = one_process.engine_as_replica if recipe.engine == "embedded" else plain_replica
    with loop.task:
        first, _ = one_process.train(trainer, loop, replica(recipe, adapter))
    assert first["grad_norm"] > 0 and first["kl"] < 1e-5, (first["grad_norm"], first["kl"])
    return first


def outcome_of(model_type):
    try:
        config = config_of(model_type)
    except Exception as error:
        return {"outcome": "does_not_build", "why": f"its default configuration raises {type(error).__name__}"}
    outcome, settings = "right", {}
    while (fault := fault_in(config, **settings)) and fault["part"] in CURES:
        outcome, cure = CURES[fault["part"]]
        settings |= cure
    if fault:
        return {"outcome": "does_not_build" if fault["part"] == "miniature" else "refused", "why": fault["text"][:120]}
    try:
        with tempfile.TemporaryDirectory() as folder:
            first = first_step_of_a_run(config, settings, Path(folder))
    except Exception as error:
        return {"outcome": "failed_later", "why": repr(error)[:300]}
    return {"outcome": outcome, **settings, "gap": float(f"{first['first_step/gap']:.2g}")}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    RolloutQueueDataset._drain_traces = lambda self: None  # that thread would keep every trainer in memory
    types = json.loads((ROOT / "data/runs/models.json").read_text())["types"] if sys.argv[1:] else {}
    for name in sys.argv[1:] or CAUSAL:
        types[name] = outcome_of(name)
        print(name, types[name], flush=True)
    found = Counter(each["outcome"] for each in types.values())
    counts = {outcome: found[outcome] for outcome in OUTCOMES}
    print(counts)
    made = {"command": "python tests/benchmarks/models.py", "then_tried_again": sys.argv[1:]}
    save("models", made | {"transformers": transformers.__version__, "counts": counts, "types": types})
