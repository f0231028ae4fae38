"""On the simulated card: the engine samples a group, the trainer takes both kinds of step, and `try` answers a prompt.

Then engine and trainer do so again, each with a tensor left on the CPU. Writes what happened to FOLDER/found.json.
"""

import json
import sys
from pathlib import Path

import torch

from lorakit.devices import require_card
from lorakit.launch import load_recipe, try_recipe
from lorakit.local.engine.core import Engine, EngineConfig, Request
from lorakit.local.engine.sampling import Sampling
from lorakit.task.chat import Turn
from lorakit.train.fast_step import speed_up
from support import bare_trainer, one_process

LEVERS = {"share_prompts": True, "skip_zero_advantages": True, "gradient_checkpointing": True}  # as in the preset gpu


def failure_of(work):
    try:
        work()
    except RuntimeError as error:
        return str(error)


def fast_step_error(trainer, row):
    """On random tokens: the toy is so sure of its own that their gradient is mostly rounding."""
    row = bare_trainer.on_policy(trainer, row | {"input_ids": torch.randint_like(row["input_ids"], 100)})
    _, trls = bare_trainer.gradient(trainer, row)
    speed_up(trainer.model, trainer.temperature, backend="eager")
    torch.compiler.set_stance("force_eager")  # nothing compiles for this card
    _, ours = bare_trainer.gradient(trainer, row)
    return bare_trainer.relative_error(ours, trls)


def main(device, folder):
    counts = sys.modules["simulated_gpu"].counts
    recipe = load_recipe(device=device, group_size=2, max_tokens=6, **LEVERS)
    trainer, loop = one_process.build(recipe, folder / "run")
    bare_trainer.ready(trainer)
    engine = Engine(EngineConfig(recipe.model_source, device=device, dtype=require_card(device).engine_dtype))
    adapter = engine.load("v1", one_process.save_adapter(trainer, folder / "v1"))

    def take_turn(prompt):
        engine.generate(request := Request(prompt, Sampling(recipe.max_tokens, top_k=50), adapter))
        return Turn(prompt, request.output, [next(iter(each.values())) for each in request.logprobs])

    samples = one_process.samples_of_a_group(loop, take_turn)
    samples[0].advantage, samples[1].advantage = 1.0, -0.5
    row = one_process.micro_batch(trainer, samples)
    difference = bare_trainer.logprobs(trainer, row)[0] - row["old_log_probs"][:, 1:]
    found = {
        "devices": [str(next(model.parameters()).device) for model in (trainer.model, engine.model)],
        "logprob_error": difference[row["completion_mask"][:, 1:].bool()].abs().mean().item(),
        "gradient": bare_trainer.gradient(trainer, row)[1].norm().item(),
        "autocast": [name for name in counts if name.startswith("torch.")],
    }
    found["fast_step_error"] = fast_step_error(trainer, row)
    operations = counts["operations"]
    found["reply"] = try_recipe(recipe, folder / "v1", "What is 123+456?")["reply"]
    found["operations_of_try"] = counts["operations"] - operations

    layer, (a, b) = next(iter(adapter.weights.items()))
    adapter = engine.load("v2", adapter.path)
    adapter.weights[layer] = (a.cpu(), b)
    found["engine_left_behind"] = failure_of(lambda: take_turn([1, 2, 3]))
    kl = trainer.replica_kl
    kl._sums = torch.zeros(kl._sums.shape)
    found["trainer_left_behind"] = failure_of(lambda: bare_trainer.gradient(trainer, row))
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
