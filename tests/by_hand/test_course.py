"""The three files stay short and plain, and notebooks 03 to 05 stay in step with them."""

import ast
import logging
import re
import runpy
import sys
from types import SimpleNamespace

import pytest

from lorakit.course import case, verdict
from lorakit.launch import load_recipe
from lorakit.local import toy
from lorakit.trl_fields import OWNED, OWNED_IN_EFFECT
from support.by_hand import FOLDER
from support.notebooks import cells_of

SYNC, LAUNCH, ROUTING = "03_adapter_sync", "04_job_launch", "05_proxy_routing"
FILES = {path.name: path.read_text() for path in FOLDER.glob("*.py")}


def definitions(source):
    nodes = [node for node in ast.parse(source).body if hasattr(node, "name")]
    return {node.name: ast.get_source_segment(source, node) for node in nodes}


def tagged(name, tag):
    return [cell.source for cell in cells_of(name) if tag in cell.metadata.get("tags", [])]


def code_blocks(markdown):
    return re.findall(r"```python\n(.*?)\n```", markdown, re.DOTALL)


def test_there_are_three_files_of_350_lines_that_import_nothing_of_ours():
    assert FILES.keys() == {"proxy.py", "train.py", "launch.py"}
    assert sum(text.count("\n") for text in FILES.values()) <= 350
    imported = set(re.findall(r"^\s*(?:from|import) ([.\w]\w*)", "\n".join(FILES.values()), re.MULTILINE))
    assert imported - sys.stdlib_module_names == {
        "aiohttp",
        "datasets",
        "huggingface_hub",
        "peft",
        "transformers",
        "trl",
    }


def test_the_cells_build_all_of_proxy_py_letter_for_letter():
    solution = code_blocks(tagged(ROUTING, "solution")[0])[0]
    built = [*tagged(SYNC, "by_hand"), *tagged(ROUTING, "by_hand"), solution]
    assert definitions("\n".join(built)) == definitions(FILES["proxy.py"])


def test_notebook_04_shows_all_of_the_other_two_below_their_imports():
    """If this fails, store its outputs again: notebooks/run_all.py 04"""
    outputs = [output.get("data", {}) for cell in cells_of(LAUNCH) for output in cell.get("outputs", [])]
    shown = [block for data in outputs for block in code_blocks(data.get("text/markdown", ""))]
    below = [re.split(r"^from .*\n", FILES[name], flags=re.MULTILINE)[-1] for name in ("train.py", "launch.py")]
    assert " ".join(shown).split() == " ".join(below).split()


def test_the_settings_for_a_gpu_are_those_of_run5():
    names, run5 = {}, load_recipe("run5")
    exec("\n".join(re.findall(r"^SETTINGS .*", FILES["train.py"], re.MULTILINE)), names)
    settings = names["SETTINGS"]
    assert settings.pop("gradient_accumulation_steps") == run5.accumulation * run5.ranks
    keys = OWNED | OWNED_IN_EFFECT
    assert len(settings) >= 10 and settings == {field: getattr(run5, keys[field]) for field in settings}


# Each is the solution with one change.
SLIPS = [
    (SYNC, "int(evaluating)", "0"),
    (SYNC, "return in_use", "return 7 if evaluating else in_use"),
    (LAUNCH, "killed_after % checkpoint_every", "killed_after % 50"),
    (LAUNCH, "killed_after % checkpoint_every", "min(killed_after, checkpoint_every) % checkpoint_every"),
    (LAUNCH, "* step_s", "* 6"),
    (LAUNCH, "* usd_an_hour", "* 24"),
    (ROUTING, "> common", ">= common"),
    (ROUTING, "> common", "> 0"),
    (ROUTING, "> common", "> 1"),
    (ROUTING, "<= imbalance", "< imbalance"),
    (ROUTING, "<= imbalance", "<= 8"),
    (ROUTING, " - busy[idlest]", ""),
    (ROUTING, " and has_room", ""),
    (ROUTING, "(-matched[i], busy[i])", "-matched[i]"),
    (ROUTING, "(-matched[i], busy[i])", "(-matched[i], -i)"),
    (ROUTING, "(-matched[i], busy[i])", "(matched[i] <= common, busy[i])"),
    (ROUTING, "range(len(busy))", "range(2)"),
    (ROUTING, "else idlest", "else (best + 1) % len(busy)"),
    (ROUTING, "range(size, len(tokens) + 1, size)", "range(2, len(tokens) + 1, 2)"),
    (ROUTING, "len(tokens) + 1", "len(tokens)"),
    (ROUTING, "len(tokens) + 1", "len(tokens) + size"),
    (ROUTING, "adapter + tokens[:end]", "'v1' + tokens[:end]"),
    (ROUTING, "tokens[:end]", "tokens[max(0, end - 2 * size) : end]"),
]


@pytest.mark.parametrize(("name", "right", "wrong"), SLIPS)
def test_a_check_notices_a_slip(name, right, wrong):
    pairs = zip(tagged(name, "exercise"), tagged(name, "solution"), strict=True)
    ((exercise, solution),) = [(one, code_blocks(text)[0]) for one, text in pairs if right in code_blocks(text)[0]]
    checks = []
    names = {"case": case, "check": lambda *arguments: checks.append(arguments)}
    exec(exercise, names)
    exec(solution.replace(right, wrong), names)
    ((blank, *cases),) = checks
    assert verdict(names[blank.__name__], *cases).startswith("Not yet")


@pytest.mark.parametrize(("block", "plugged_in"), [(0, True), (1, False)], ids=["right", "wrong"])
def test_the_readers_rule_is_plugged_in_once_it_passes(block, plugged_in):
    names = runpy.run_path(FOLDER / "proxy.py")
    names |= {"by_hand": dict(names), "case": case, "verdict": verdict, "check": lambda *_: None}
    (plug,) = [cell.source for cell in cells_of(ROUTING) if cell.source.startswith("def best_rule")]
    exec(tagged(ROUTING, "exercise")[0], names)
    exec(code_blocks(tagged(ROUTING, "solution")[0])[block], names)
    exec(definitions(plug)["best_rule"], names)
    assert names["best_rule"]() is (names if plugged_in else names["by_hand"])["choose"]


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        (r"so \boxed{12}.", "12", 1),
        (r"\boxed{\frac{1}{2}}", r"\frac{1}{2}", 1),
        (r"\boxed{3}, no, \boxed{12}", "12", 1),
        (r"\boxed{12}, no, \boxed{3}", "12", 0),
        (r"\boxed{123}", "12", 0),
        (r"\boxed{12", "12", 0),
        ("12}", "12", 0),
    ],
)
def test_the_reward_reads_the_last_box(reply, answer, reward):
    names = {}
    exec(definitions(FILES["train.py"])["boxed"], names)
    assert names["boxed"]([[{"role": "assistant", "content": reply}]], [answer], prompts=["?"]) == [reward]


def test_trl_decides_as_the_table_of_notebook_03_says(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM
    from trl.experimental.async_grpo import async_grpo_trainer as trl

    monkeypatch.setattr(trl, "logger", logging.getLogger(__name__))  # its own needs accelerate's state

    def travels_alone(slots=6, engines=1, enabled=True, **options):
        adapter = LoraConfig(**{"r": 1, "target_modules": "all-linear"} | options)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(toy.MODEL), adapter)
        server = {"lora_config": {"max_loras": slots, "max_lora_rank": 1} if enabled else None}
        server["parallel_config"] = {"data_parallel_size": engines}
        return trl.select_adapter_sync(server, model, SimpleNamespace(max_staleness=4))

    assert travels_alone()
    for change in ({"use_dora": True}, {"modules_to_save": ["norm"]}, {"enabled": False}, {"engines": 2}):
        assert not travels_alone(**change), change
    for change, flag in (({"r": 8}, "--max-lora-rank"), ({"slots": 5}, "--max-loras 6")):
        with pytest.raises(ValueError, match=flag):
            travels_alone(**change)
