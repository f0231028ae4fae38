import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorakit.local import toy
from lorakit.task.data import load_problems, prompt_ids


def random_adapter(folder, seed, rank=1, scale=0.05, model=toy.MODEL, targets="all-linear"):
    """Save an adapter that has a clear effect, and return it as a PEFT model to compare with."""
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)).eval()
    for name, parameter in policy.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=scale)
    policy.save_pretrained(folder)
    return policy


@torch.no_grad()
def logprobs_of(policy, prompt, output, temperature=1.0):
    logits = policy(input_ids=torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(output)), output].tolist()


def toy_prompts(count):
    tokenizer = AutoTokenizer.from_pretrained(toy.MODEL)
    return [prompt_ids(tokenizer, problem) for problem in load_problems(toy.HELD_OUT)[:count]]
