"""Exports a run of notebook 13's task, and asks each server the held-out questions with no setting but the question.

    python tests/benchmarks/export.py RUN

RUN is a whole run of that notebook. It needs LORASYNC_VLLM_PYTHON, and `ollama` on the PATH.
"""

import contextlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import httpx2
from transformers import AutoTokenizer

from lorakit import launch, runfolder
from lorakit.launch import services
from lorakit.launch.processes import free_ports
from support import ROOT, plain_user
from support.commands import Command
from support.results import save

score = runpy.run_path(ROOT / "notebooks/bills/reward.py")["score"]
http = httpx2.Client(trust_env=False, timeout=600)
AWKWARD = 'Say """this""" {{ .Prompt }} {% raw %} \\n 北京\u00a0😀\r\n"'
SPLIT_OTHERWISE = ["It costs $5.", "I think it's fine."]


@contextlib.contextmanager
def serving(log, command, url, env):
    def is_up():
        with contextlib.suppress(httpx2.TransportError):
            return http.get(url).is_success

    with Command(log, program=list(map(str, command)), env=env) as server:
        server.wait_until(is_up, every=1)
        yield


def ask(url, **body):
    return http.post(url, json=body).raise_for_status().json()


def asking(question):
    return [{"role": "user", "content": question}]


def in_vllm(model, questions, scratch):
    port = next(free_ports())
    url = f"http://127.0.0.1:{port}"
    command = [os.environ["LORASYNC_VLLM_PYTHON"], "-P", Path(services.__file__).with_name("serve_with_vllm.py")]
    command += ["serve", model, "--served-model-name", "mine", "--dtype", "float32", "--host", "127.0.0.1"]
    command += ["--port", port, "--enforce-eager", "--block-size", 32, "--max-model-len", 256]
    env = services.VLLM_CPU_ENV | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}

    def reply(question):
        answer = ask(f"{url}/v1/chat/completions", model="mine", messages=asking(question))
        return answer["choices"][0]["message"]["content"]

    with serving(scratch / "vllm.log", command, f"{url}/health", env), ThreadPoolExecutor(32) as pool:
        return {"version": http.get(f"{url}/version").json()["version"], "replies": list(pool.map(reply, questions))}


def in_ollama(model, awkward_model, questions, scratch):
    url = f"http://127.0.0.1:{next(free_ports())}"
    env = {"OLLAMA_HOST": url, "HOME": str(scratch), "OLLAMA_NO_CLOUD": "1"}
    one_thread = {"options": {"num_thread": 1}, "stream": False}  # more would spin on a busy machine
    tokenizer = AutoTokenizer.from_pretrained(model)

    def chat(question):
        return ask(f"{url}/api/chat", model="mine", messages=asking(question), **one_thread)

    def extra_tokens(question, answer):
        ids = tokenizer.apply_chat_template(asking(question), add_generation_prompt=True, return_dict=False)
        return answer["prompt_eval_count"] - len(ids)

    def renders_alike(messages):
        shown = ask(f"{url}/api/chat", model="awkward", messages=messages, _debug_render_only=True, **one_thread)
        template = AutoTokenizer.from_pretrained(awkward_model).apply_chat_template
        expected = template(messages, add_generation_prompt=True, tokenize=False)
        return shown["_debug_info"]["rendered_template"] == expected

    with serving(scratch / "ollama.log", ["ollama", "serve"], url, env):
        for name, folder in {"mine": model, "awkward": awkward_model}.items():
            create = ["ollama", "create", name, "-f", folder / "Modelfile"]
            subprocess.run(create, env=os.environ | env, check=True, capture_output=True)
        answers = list(map(chat, questions))
        talk = [*asking("One"), {"role": "assistant", "content": "Two"}, *asking("Three")]
        talks = [asking("One"), talk, [{"role": "system", "content": "Mine"}, *talk]]
        return {
            "version": http.get(f"{url}/api/version").json()["version"],
            "replies": [answer["message"]["content"] for answer in answers],
            "prompts_of_another_length": sum(map(bool, map(extra_tokens, questions, answers))),
            "extra_tokens": {text: extra_tokens(text, chat(text)) for text in SPLIT_OTHERWISE},
            "awkward_text_stays_text": all(map(renders_alike, talks)),
        }


def with_awkward_prompts(run, copy):
    shutil.copytree(run, copy)
    about = json.loads((copy / runfolder.RUN).read_text())
    about["recipe"] |= {"system_prompt": AWKWARD, "prompt_suffix": AWKWARD}
    runfolder.write_json(copy / runfolder.RUN, about)
    return copy


def compare(run, scratch):
    problems = runfolder.read_rows(run / runfolder.EVAL_PROBLEMS)
    questions = [problem["prompt"][-1]["content"] for problem in problems]
    totals = [problem["total"] for problem in problems]
    last = runfolder.read_rows(run / runfolder.EVAL)[-1]
    rows = [row for row in runfolder.read_rows(run / runfolder.EVAL_ROLLOUTS) if row["step"] == last["step"]]
    evaluated = {row["problem"]: row["completion"] for row in rows}

    model = launch.export(run, scratch / "model")
    awkward_model = launch.export(with_awkward_prompts(run, scratch / "run"), scratch / "awkward")
    users = {
        "transformers 5": lambda: plain_user.replies(model, questions),
        "transformers 4": lambda: plain_user.replies_of(plain_user.install_older(scratch / "older"), model, questions),
        "vLLM": lambda: in_vllm(model, questions, scratch),
        "Ollama": lambda: in_ollama(model, awkward_model, questions, scratch),
    }
    results = {"problems": len(problems), "held_out": last["reward"], "replies_recorded": len(evaluated)}
    reference = None
    for name, use in users.items():
        result = use()
        replies = result.pop("replies")
        reference = reference or replies
        result["score"] = mean(map(score, replies, questions, totals))
        result["same_as_recorded"] = sum(replies[number] == text for number, text in evaluated.items())
        result["same_as_transformers_5"] = sum(map(str.__eq__, replies, reference))
        results[name] = result
        print(name, result, flush=True)
    return results


if __name__ == "__main__":
    run = Path(sys.argv[1])
    sys.argv[1] = "RUN"  # the stored command names no folder of this machine
    with tempfile.TemporaryDirectory() as folder:
        save("export", compare(run, Path(folder)))
