"""A recipe says everything about a run. The defaults are the `laptop` preset."""

import difflib
import re
import shlex
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from . import runfolder
from .errors import InputError
from .local import toy
from .presets import ON_A_CPU, PRESETS

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v)]
Requirement = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.\[\],<>=!~*+-]*$")]  # no pip option, path or URL
Requirements = Annotated[list[Requirement], BeforeValidator(lambda v: v.split() if isinstance(v, str) else v)]
Flags = Annotated[list[Text], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)]

# What is left of \boxed, \frac, \right, \times, \text and \theta once TOML has read them
LATEX_READ_AS_AN_ESCAPE = re.compile(r"[\b\f]|\r(?!\n)|\t(imes|ext\w*\{|heta)")

NCCL = "TRL would fall back to sending merged weights over NCCL, which separate machines cannot do here"


class Recipe(BaseModel):
    """docs/recipes.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The task
    model: Text = "toy"
    dataset: Text = "toy"
    split: Text = "train"
    subset: str = ""
    prompt_column: str = ""
    answer_column: str = ""
    prompt_suffix: str = ""
    reward: Text = "boxed"
    steps: Count = 60
    seed: int = Field(default=0, ge=0, lt=2**31)

    # Evaluation and records
    eval_dataset: str = ""
    eval_split: Text = "test"
    eval_subset: str = ""
    eval_every: int = Field(default=50, ge=0)
    eval_samples: Count = 4
    eval_temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    keep_rollouts: Annotated[int, Field(ge=0)] | Literal["all"] = 2

    # The adapter
    rank: int = Field(default=1, ge=1, le=512)
    alpha: Count = 2
    target_modules: Names = Field(default=["all-linear"], min_length=1)
    use_dora: bool = False
    modules_to_save: Names = []

    # The optimiser and the batch
    learning_rate: Positive = 3e-3
    adam_beta2: float = Field(default=0.95, gt=0, lt=1)
    group_size: int = Field(default=8, ge=2)
    micro_batch: Count = 4
    accumulation: Count = 8
    token_budget: int = Field(default=0, ge=0)
    gradient_checkpointing: bool = False
    fast_step: bool = False
    skip_zero_advantages: bool = False
    ranks: Count = 1
    checkpoint_every: Count = 50
    keep_checkpoints: int = Field(default=0, ge=0)

    # Generation
    temperature: float = Field(default=1.0, ge=0.01, le=2)  # vLLM refuses more, and quietly raises less
    max_tokens: Count = 48
    context: Count = 256
    in_flight: Count = 64
    queue_size: Count = 64
    replicas: int = Field(default=2, ge=1, le=64)
    engine: Literal["embedded", "vllm"] = "embedded"
    max_num_seqs: int = Field(default=0, ge=0)
    token_time_s: float = Field(default=0.0, ge=0, le=1)
    data_parallel_size: Count = 1
    vllm_args: Flags = []
    routing: Literal["prefix", "published", "round_robin"] = "prefix"

    # Sync
    sync: Literal["pause", "overlap", "background"] = "overlap"
    transport: Literal["bucket", "direct"] = "bucket"
    sync_every: Count = 4
    max_staleness: int = Field(default=4, ge=0)
    retry_s: Positive = 0.25
    policy_check: bool = True
    stall_s: Positive = 10.0
    bucket_lag_s: float = Field(default=0.0, ge=0, le=120)

    # Where it runs
    backend: Literal["local", "jobs"] = "local"
    device: Literal["cpu", "cuda"] = "cpu"
    replica_urls: Names = []
    replica_token_env: str = ""
    trackio: Annotated[str, BeforeValidator(lambda v: "" if v == "off" else v)] = ""

    # On Hugging Face Jobs
    trainer_flavor: Text = "h200x2"
    replica_flavor: Text = "h200"
    reshard_after_forward: bool = False
    namespace: str = Field(default="", pattern=r"^[\w.-]*$")
    bucket: str = Field(default="lorasync", pattern=r"^\w[\w.-]*$")
    pip_packages: Requirements = []
    max_cost_usd: Positive = 5.0
    expected_step_s: Positive = 30.0
    scheduling_timeout_s: int = Field(default=900, ge=5, le=43_200)
    poll_s: float = Field(default=10.0, gt=0, le=60)

    @model_validator(mode="after")
    def _keeps_adapter_only_sync(self) -> Self:
        if self.use_dora:
            raise ValueError(f"use_dora: vLLM cannot serve DoRA's magnitude vectors. {NCCL}.")
        if self.modules_to_save:
            raise ValueError(f"modules_to_save: fully trained modules do not fit in an adapter vLLM can load. {NCCL}.")
        if any(part in name for name in self.target_modules for part in ("lm_head", "embed_tokens")):
            raise ValueError(f"target_modules: TRL does not sync an adapter on the head or the embeddings. {NCCL}.")
        if self.data_parallel_size > 1 or any(_asks_for_data_parallelism(flag) for flag in self.vllm_args):
            raise ValueError(
                f"With data parallelism a load reaches only one of a server's engines. {NCCL}. Raise replicas instead."
            )
        return self

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_tokens >= self.context:
            raise ValueError(f"max_tokens={self.max_tokens} leaves no room for a prompt in context={self.context}.")
        if 0 < self.token_budget < self.context:
            raise ValueError(f"token_budget must be 0 or at least context={self.context}, or long samples are dropped.")
        if 0 < (self.eval_temperature or 0) < 0.01:
            raise ValueError("eval_temperature must be 0, for greedy scoring, or at least 0.01.")
        if self.vllm_args and self.engine != "vllm":
            raise ValueError("vllm_args needs engine=vllm.")
        if self.token_time_s and (self.engine != "embedded" or self.replica_urls):
            raise ValueError("token_time_s slows only the embedded engine's replicas that this run starts.")
        if not re.fullmatch(r"|local|[\w.-]+/[\w.-]+", self.trackio):
            raise ValueError(f"trackio must be off, local or a Space as USER/SPACE, not {self.trackio!r}.")
        if self.reward != "boxed" and not self.reward.rpartition(":")[0].endswith(".py"):
            raise ValueError(f"reward must be `boxed` or `FILE.py:FUNCTION`, not {self.reward!r}.")
        return self

    @model_validator(mode="after")
    def _suits_its_backend(self) -> Self:
        if self.backend == "jobs" and (self.engine != "vllm" or self.replica_urls):
            raise ValueError(
                "backend=jobs starts its own vLLM replicas: it needs engine=vllm and no replica_urls. "
                "To train on this machine, set backend=local."
            )
        if self.bucket_lag_s and (self.backend == "jobs" or self.replica_urls):
            raise ValueError("bucket_lag_s delays only replicas that are started on this machine.")
        if self.backend == "jobs" and self.trackio == "local":
            raise ValueError("A Job's disk is lost when it ends: set trackio to a Space, as in USER/SPACE.")
        return self

    @property
    def model_source(self) -> str:
        return str(toy.MODEL) if self.model == "toy" else self.model

    @property
    def dataset_source(self) -> str:
        return str(toy.TRAIN) if self.dataset == "toy" else self.dataset

    def model_in(self, folder: Path) -> str:
        """The model of the run in this folder. On Jobs, a model that is not on the Hub was copied there."""
        copy = folder / runfolder.MODEL
        return str(copy) if copy.is_dir() else self.model_source

    @property
    def held_out(self) -> "Recipe":
        """The held-out set as a task of its own: `dataset`, `temperature` and `group_size` are evaluation's."""
        temperature = self.temperature if self.eval_temperature is None else self.eval_temperature
        same_source = self.eval_dataset == self.dataset
        changes = {
            "dataset": str(toy.HELD_OUT) if self.eval_dataset == "toy" else self.eval_dataset,
            "split": self.eval_split,
            "subset": self.eval_subset or (self.subset if same_source else ""),
            "temperature": temperature,
            "group_size": self.eval_samples if temperature else 1,  # every greedy try is the same
        }
        return self.model_copy(update=changes)


def _asks_for_data_parallelism(argument: str) -> bool:
    return argument.replace("_", "-").startswith(("--data-parallel", "-dp"))


def load_recipe(source: str | Path = "laptop", **changes: Any) -> Recipe:
    """A preset or a TOML file, with changes on top. A file builds on its `preset`, or on `laptop`."""
    return resolve(source, changes)


def resolve(source: str | Path, changes: Mapping[str, Any]) -> Recipe:
    preset, values = (str(source), {}) if source in PRESETS else _read(Path(source))
    values |= _from_here(changes)
    sizes = ON_A_CPU if preset == "laptop" and values.get("model", "toy") != "toy" else {}
    return _validated(PRESETS[preset] | sizes, values)


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """A copy of a recipe, with changes that are read and checked as `load_recipe`'s are."""
    return _validated(recipe.model_dump(), _from_here(changes))


def _from_here(changes: Mapping[str, Any]) -> dict[str, Any]:
    if callable(changes.get("reward")):
        changes = {**changes, "reward": _where_defined(changes["reward"])}
    return _anchored(changes, Path.cwd())


def _validated(base: dict[str, Any], values: dict[str, Any]) -> Recipe:
    for key, value in values.items():
        if key not in Recipe.model_fields:
            raise InputError(f"There is no recipe key {key!r}.{suggestion(key, list(Recipe.model_fields))}")
        if isinstance(value, bool) and Recipe.model_fields[key].annotation is not bool:  # it would pass for 0 or 1
            raise InputError(f"{key} is not a switch, so it cannot be {str(value).lower()}.")
    try:
        recipe = Recipe(**(base | values))
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None
    tuned = [key for key in recipe.model_dump(exclude_defaults=True) if key.startswith("eval_")]
    if tuned and not recipe.eval_dataset:
        raise InputError(f"{tuned[0]} needs held-out problems: set eval_dataset too.")
    return recipe


def parse_setting(setting: str) -> tuple[str, Any]:
    """`KEY=VALUE` from the command line. The value stays text, unless it is a TOML list."""
    key, equals, value = setting.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {setting!r}.")
    try:
        return key.strip(), tomllib.loads(f"v = {value}")["v"] if value.startswith("[") else value
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'--set {key}: a list is written ["a", "b"] or a,b ({error}).') from None


def _read(path: Path) -> tuple[str, dict[str, Any]]:
    if not path.is_file():
        hint = suggestion(str(path), list(PRESETS))
        raise InputError(f"{path} is neither a file nor a preset ({', '.join(PRESETS)}).{hint}")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    for key, value in values.items():
        texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
        if any(map(LATEX_READ_AS_AN_ESCAPE.search, texts)):
            raise InputError(
                f"{path}: between double quotes, TOML reads a backslash in {key} as the start of a control "
                "character. Use single quotes, as in '\\boxed{}', or double each backslash."
            )
    preset = str(values.pop("preset", "laptop"))
    if preset not in PRESETS:
        raise InputError(f"{path}: there is no preset {preset!r}.{suggestion(preset, list(PRESETS))}")
    return preset, _anchored(values, path.parent)


def _where_defined(function: Any) -> str:
    """A reward runs in another process, and perhaps on another machine, so it is passed as its file and name."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module and module.__name__ != "__main__" and getattr(module, name, None) is function:
        return f"{getattr(module, '__file__', '')}:{name}"
    name = name if name.isidentifier() else "score"
    raise InputError(
        "A reward runs in another process, so it must be a top-level function in a file of its own. In a notebook, "
        f'start its cell with `%%writefile reward.py`, put its imports there too, and pass reward="reward.py:{name}".'
    )


def _anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths among the values absolute, so that the recipe means the same from any directory."""
    anchored = dict(values)
    for key in ("model", "dataset", "eval_dataset", "reward"):
        if isinstance(values.get(key), str | Path) and values[key] not in ("toy", "boxed", ""):
            name, colon, function = str(values[key]).rpartition(":") if key == "reward" else (str(values[key]), "", "")
            path = folder / Path(name).expanduser()
            anchored[key] = f"{path.resolve()}{colon}{function}" if name and path.exists() else str(values[key])
    return anchored


def suggestion(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _explain(error: Mapping[str, Any]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    return f"{error['loc'][0]}={error['input']!r}: {message}." if error["loc"] else message
