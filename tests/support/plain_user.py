"""Uses an exported folder as a stranger would: with transformers alone, and with nothing but the questions.

python plain_user.py FOLDER < QUESTIONS.json prints the replies as JSON. See `replies_of` for transformers 4.57.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

OLDER = ["transformers==4.57.6", "huggingface_hub==0.36.2", "tokenizers==0.22.2"]
BATCH = 32


def install_older(folder):
    """transformers 4.57, to go in front of the installed one."""
    pip = os.environ.get("PIP", f"{sys.executable} -m pip").split()
    python = ["--python", sys.executable] if Path(pip[0]).name == "uv" else ["--no-compile"]
    pip[0] = shutil.which(pip[0]) or pip[0]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", *python, "--target", folder, *OLDER], check=True)
    return folder


def replies_of(packages, folder, questions):
    """`replies`, in a process that finds these packages first."""
    environment = os.environ | {"PYTHONPATH": str(packages)}
    command = [sys.executable, "-P", __file__, folder]
    done = subprocess.run(command, input=json.dumps(questions), env=environment, stdout=subprocess.PIPE, text=True)
    done.check_returncode()
    return json.loads(done.stdout)


def replies(folder, questions):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    texts = []
    for first in range(0, len(questions), BATCH):
        chats = [[{"role": "user", "content": question}] for question in questions[first : first + BATCH]]
        options = {"add_generation_prompt": True, "padding": True, "return_dict": True, "return_tensors": "pt"}
        batch = tokenizer.apply_chat_template(chats, **options)
        ids = model.generate(batch["input_ids"], attention_mask=batch["attention_mask"])
        texts += tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return {"version": transformers.__version__, "replies": texts}


if __name__ == "__main__":
    print(json.dumps(replies(sys.argv[1], json.load(sys.stdin))))
