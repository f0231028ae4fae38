import json

import pytest

import lorasync
from lorakit.errors import InputError
from lorakit.launch import load_recipe, plan
from lorakit.launch.prepare import prepare
from lorakit.recipe import parse_setting
from lorasync.cli import main


def flag(service, name):
    return service["command"][service["command"].index(name) + 1]


def test_slots_rank_limit_and_seeds_follow_from_the_recipe():
    services = plan(load_recipe(rank=4, max_staleness=2, replicas=3))["services"]
    replicas = [service for service in services if service["role"] == "replica"]
    assert {(flag(r, "--max-loras"), flag(r, "--max-lora-rank"), flag(r, "--host")) for r in replicas} == {
        ("4", "8", "127.0.0.1")
    }
    assert len({flag(replica, "--seed") for replica in replicas}) == 3


@pytest.mark.parametrize(
    "settings",
    [
        ["use_dora=true"],
        ["modules_to_save=lm_head"],
        ['target_modules=["q_proj", "embed_tokens"]'],
        ["data_parallel_size=2"],
        ["engine=vllm", "vllm_args=--data_parallel_size=2"],
        ["engine=vllm", "vllm_args=-dp 2"],
    ],
)
def test_what_would_need_nccl_is_refused_before_anything_starts(settings, tmp_path, capsys):
    assert main(["run", "laptop", "--out", str(tmp_path / "run"), *(f"--set={s}" for s in settings)]) == 2
    assert "NCCL" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("step=3", "Did you mean 'steps'"),
        ("Rank=3", "Did you mean 'rank'"),
        ("steps=many", "steps='many'"),
        ("steps=0", "greater than or equal to 1"),
        ("learning_rate=nan", "finite"),
        ("rank=513", "512"),
        ("max_tokens=256", "no room"),
        ("token_budget=100", "at least context"),
        ("sync=later", "'pause'"),
        ("steps", "KEY=VALUE"),
        ("source=x", "no recipe key"),
        ("trackio=true", "USER/SPACE"),
        ("replica_urls=127.0.0.1:9", "a URL such as"),
    ],
)
def test_a_bad_setting_is_named(setting, complaint, capsys):
    assert main(["plan", "laptop", "--set", setting]) == 2
    assert complaint in capsys.readouterr().err


def test_a_file_builds_on_a_preset_and_its_paths_are_relative_to_it(tmp_path):
    (tmp_path / "mine.jsonl").touch()
    (tmp_path / "r.toml").write_text('preset = "laptop"\ndataset = "mine.jsonl"\nsteps = 5\nrank = 2')
    recipe = load_recipe(tmp_path / "r.toml", **dict([parse_setting("steps=7")]))
    assert (recipe.dataset, recipe.steps, recipe.rank) == (str(tmp_path / "mine.jsonl"), 7, 2)
    with pytest.raises(InputError, match="Did you mean 'laptop'"):
        load_recipe("labtop")


def test_trackio_off_is_off():
    assert load_recipe("run5", trackio="off") == load_recipe("run5")


def test_a_replicas_idle_gpus_are_not_rented():
    with pytest.raises(InputError, match="would use one"):
        plan(load_recipe("run5", replica_flavor="h200x2"))
    assert plan(load_recipe("run5", replica_flavor="h200x2", vllm_args="-tp 2"))["cost"]["per_hour_usd"] == 40.04


def test_another_model_gets_smaller_sizes_unless_they_are_set():
    recipe = load_recipe(model="org/model", max_tokens=100)
    assert (recipe.micro_batch * recipe.accumulation, recipe.max_tokens) == (16, 100)


def test_plan_prints_json(capsys):
    assert main(["plan", "laptop", "--json"]) == 0
    roles = [service["role"] for service in json.loads(capsys.readouterr().out)["services"]]
    assert sorted(roles) == ["gateway", "gateway", "proxy", "replica", "replica", "trainer"]


def test_prompts_that_do_not_fit_are_left_out_and_counted(tmp_path):
    rows = [{"prompt": "x" * length, "answer": "1"} for length in (500, *range(5, 15))]
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert (
        prepare(load_recipe(dataset=tmp_path / "set.jsonl"), tmp_path / "run").about["problems"].items()
        >= {
            "kept": 10,
            "too_long": 1,
        }.items()
    )
    assert "x" * 500 not in (tmp_path / "run" / "problems.jsonl").read_text()


def test_a_folder_in_use_for_something_else_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="not a run"):
        prepare(load_recipe(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_changed_recipe_is_refused_with_the_difference(tmp_path):
    prepare(load_recipe(), tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    with pytest.raises(InputError, match="rank: was 1, now 2"):
        prepare(load_recipe(rank=2), tmp_path)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (r'prompt_suffix = "Put it in \boxed{}"', "single quotes"),
        (r'prompt_suffix = "as \frac{a}{b}"', "single quotes"),
        (r'prompt_suffix = "use \times"', "single quotes"),
        ("steps = true", "steps is not a switch"),
        ("learning_rate = true", "learning_rate is not a switch"),
        ("keep_rollouts = true", "keep_rollouts is not a switch"),
        ("keep_rollouts = 'some'", "'all'"),
        ("eval_every = 10", "set eval_dataset"),
        ("eval_dataset = 'toy'\neval_temperature = 0.001", "0, for greedy"),
    ],
)
def test_a_file_that_cannot_mean_what_it_says_is_refused(tmp_path, line, complaint):
    (tmp_path / "r.toml").write_text(line)
    with pytest.raises(InputError, match=complaint):
        load_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize("written", [r"' \boxed{}'", r'" \\boxed{}"'])
def test_a_suffix_keeps_its_backslash(tmp_path, written):
    (tmp_path / "r.toml").write_text(f"prompt_suffix = {written}")
    assert load_recipe(tmp_path / "r.toml").prompt_suffix == r" \boxed{}"


@pytest.mark.parametrize("seed", [0, 123_456_789, 2**31 - 1])
def test_any_seed_gives_each_replica_one_that_numpy_takes(seed):
    seeds = {int(flag(s, "--seed")) for s in plan(load_recipe(seed=seed))["services"] if s["role"] == "replica"}
    assert len(seeds) == 2 and max(seeds) < 2**32


def test_evaluation_gets_a_slot_of_its_own_and_the_proxy_gets_stall_s():
    services = {s["name"]: s for s in plan(load_recipe(eval_dataset="toy", stall_s=45))["services"]}
    assert (flag(services["replica-0"], "--max-loras"), flag(services["proxy"], "--stall-s")) == ("7", "45.0")


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"lorasync {lorasync.__version__}\n"
