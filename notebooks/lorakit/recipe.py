"""A recipe says everything about a run. The defaults are the `laptop` preset."""

import contextlib
import difflib
import functools
import json
import re
import shlex
import sys
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError, model_validator

from . import runfolder, trl_fields
from .errors import InputError
from .local import toy
from .presets import PRESETS, for_a_real_model

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v)]
Requirement = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.\[\],<>=!~*+-]*$")]  # no pip option, path or URL
Requirements = Annotated[list[Requirement], BeforeValidator(lambda v: v.split() if isinstance(v, str) else v)]
Weights = Annotated[list[float], BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v)]
Sources = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Flags = Annotated[list[Text], BeforeValidator(lambda v: shlex.split(v) if isinstance(v, str) else v)]

FILE_AND_NAME = re.compile(r".+\.py:\w+")
PATH_KEYS = ("model", "dataset", "eval_dataset", "init_adapter")
CODE_KEYS = ("reward", "tools", "environment")
_DATA_PARALLEL_FLAG = re.compile("--data[-_]parallel|-dp")
_REWARDS = ("boxed", "brief")
BUILT_IN = (*_REWARDS, *toy.FOLDERS)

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
    system_prompt: str = ""
    reward: Text | list[Text] = "boxed"
    reward_weights: Weights = []
    solved_by: str = ""
    tools: Sources = []
    environment: str = ""
    tool_timeout_s: Positive = 30.0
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
    init_adapter: str = ""

    # The optimiser and the batch
    learning_rate: Positive = 3e-3
    adam_beta2: float = Field(default=0.95, gt=0, lt=1)
    group_size: int = Field(default=8, ge=2)
    micro_batch: Count = 4
    accumulation: Count = 8
    token_budget: int = Field(default=0, ge=0)
    gradient_checkpointing: bool = False
    attention: str = Field(default="", pattern=r"^(|sdpa|[\w.-]+/[\w.-]+(@[\w.-]+)?)$")
    fast_step: bool = False
    skip_zero_advantages: bool = False
    share_prompts: bool = False
    ranks: Count = 1
    checkpoint_every: Count = 50
    keep_checkpoints: int = Field(default=0, ge=0)
    trl: dict[str, JsonValue] = {}

    # Generation
    temperature: float = Field(default=1.0, ge=0.01, le=2)  # vLLM refuses more, and quietly raises less
    max_tokens: Count = 48
    context: Count = 256
    in_flight: Count = 64
    queue_size: Count = 64
    lookahead: int = Field(default=0, ge=0)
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
    device: Literal["cpu", "cuda", "mps"] = "cpu"
    step_timeout_s: float = Field(default=0.0, ge=0)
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
        if self.data_parallel_size > 1 or any(map(_DATA_PARALLEL_FLAG.match, self.vllm_args)):
            raise ValueError(f"With data parallelism a load reaches only one engine. {NCCL}. Raise replicas instead.")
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
        return self

    @model_validator(mode="after")
    def _names_its_code(self) -> Self:
        for source in self.rewards:
            if source not in _REWARDS and not FILE_AND_NAME.fullmatch(source):
                raise ValueError(f"reward must be `boxed`, `brief` or `FILE.py:FUNCTION`, not {source!r}.")
        for source in filter(None, [*self.tool_sources, self.environment]):
            if not FILE_AND_NAME.fullmatch(source):
                raise ValueError(f"tools and environment must be `FILE.py:NAME`, not {source!r}.")
        if not (self.rewards or self.environment):
            raise ValueError("reward may be empty only with an environment that has a get_reward method.")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise ValueError(f"reward_weights needs {len(self.rewards)} numbers, one for each reward.")
        if self.reward_weights and not any(self.reward_weights) and not self.environment:
            raise ValueError("reward_weights are all 0, so nothing would be learned.")
        judges = [source.rpartition(":")[2] for source in self.rewards] + ["environment"] * bool(self.environment)
        if self.solved_by not in ("", "total") and judges.count(self.solved_by) != 1:
            raise ValueError(f"solved_by must be total, or name one of {', '.join(judges)}.")
        return self

    @model_validator(mode="after")
    def _leaves_trl_working(self) -> Self:
        for field, value in self.trl.items():
            if (refusal := trl_fields.refusal(field)) and (field, value) != ("fp16", False):  # float32 on a T4
                raise ValueError(refusal)
        if not isinstance(self.template_options, dict):
            raise ValueError("trl.chat_template_kwargs must be a table, as in {enable_thinking = false}.")
        for field, (least, most) in {"top_p": (1e-6, 1), "min_p": (0, 1), "top_k": (-1, 2**31)}.items():
            if isinstance(value := self.trl.get(field), int | float) and not least <= value <= most:
                raise ValueError(f"trl.{field} must be from {least} to {most}, or the replicas refuse every request.")
        if "repetition_penalty" in self.sampling and self.engine == "embedded" and not self.replica_urls:
            raise ValueError("The embedded engine has no trl.repetition_penalty. It needs engine=vllm.")
        return self

    @model_validator(mode="after")
    def _suits_its_backend(self) -> Self:
        if self.backend == "jobs" and (self.engine != "vllm" or self.replica_urls):
            cause = "backend=jobs starts its own vLLM replicas: it needs engine=vllm and no replica_urls."
            raise ValueError(f"{cause} To train on this machine, set backend=local.")
        if self.bucket_lag_s and (self.backend == "jobs" or self.replica_urls):
            raise ValueError("bucket_lag_s delays only replicas that are started on this machine.")
        if self.backend == "jobs" and self.trackio == "local":
            raise ValueError("A Job's disk is lost when it ends: set trackio to a Space, as in USER/SPACE.")
        return self

    @property
    def model_source(self) -> str:
        return toy.file_for(self.model, toy.MODEL)

    @property
    def dataset_source(self) -> str:
        return toy.file_for(self.dataset, toy.TRAIN)

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward

    @property
    def tool_sources(self) -> list[str]:
        return [toy.TOOLS.get(source, source) for source in self.tools]

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def own_code(self) -> list[str]:
        """Each FILE.py:NAME of the user's."""
        return [source for source in [*self.rewards, *self.tools, self.environment] if source not in ("", *BUILT_IN)]

    @property
    def template_options(self) -> Any:
        return self.trl.get("chat_template_kwargs", {})

    @property
    def sampling(self) -> dict[str, Any]:
        """What `[trl]` changes about sampling."""
        return {key: self.trl[key] for key, off in trl_fields.SAMPLING.items() if self.trl.get(key, off) != off}

    @property
    def trackers(self) -> list[str]:
        asked: Any = self.trl.get("report_to", [])
        names = [*(asked if isinstance(asked, list) else [asked]), *(["trackio"] if self.trackio else [])]
        return [name for name in dict.fromkeys(map(str, names)) if name != "none"]

    def model_in(self, folder: Path) -> str:
        """The model of the run in this folder. On Jobs, a model that is not on the Hub was copied there."""
        copy = folder / runfolder.MODEL
        return str(copy) if copy.is_dir() else self.model_source

    @property
    def held_out(self) -> "Recipe":
        """The held-out set as a task of its own: `dataset`, `temperature` and `group_size` are evaluation's."""
        temperature = self.temperature if self.eval_temperature is None else self.eval_temperature
        same_source = self.eval_dataset == self.dataset
        is_the_toys = self.eval_dataset == "toy" and self.dataset in toy.FOLDERS
        changes = {
            "dataset": toy.file_for(self.dataset if is_the_toys else self.eval_dataset, toy.HELD_OUT),
            "split": self.eval_split,
            "subset": self.eval_subset or (self.subset if same_source else ""),
            "temperature": temperature,
            "group_size": self.eval_samples if temperature else 1,  # every greedy try is the same
        }
        return self.model_copy(update=changes)


def load_recipe(source: str | Path = "laptop", **changes: Any) -> Recipe:
    """A preset or a TOML file, with changes on top. A file builds on its `preset`, or on `laptop`."""
    return resolve(source, changes)


def resolve(source: str | Path, changes: Mapping[str, Any]) -> Recipe:
    preset, values = (str(source), {}) if source in PRESETS else _read(Path(source))
    values = _merged(values, _from_here(changes))
    is_large = values.get("model", "toy") not in BUILT_IN
    is_for_a_toy = PRESETS[preset].get("model", "toy") in BUILT_IN
    base = PRESETS[preset] | ({"eval_dataset": ""} if "dataset" in values else {})
    if is_large and is_for_a_toy:
        device = values.get("device", "cpu")
        base |= for_a_real_model(device, _validated(base | for_a_real_model(device), values).max_tokens)
    return _validated(base, values)


def changed(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """A copy of a recipe, with changes that are read and checked as `load_recipe`'s are."""
    return _validated(recipe.model_dump(), _from_here(changes))


def _from_here(changes: Mapping[str, Any]) -> dict[str, Any]:
    changes = dict(changes)
    for key in changes.keys() & CODE_KEYS:
        changes[key] = _each(changes[key], functools.partial(_where_defined, key=key))
    return _anchored(changes, Path.cwd())


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return [change(one) for one in value] if isinstance(value, list | tuple) else change(value)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged, and `trl.a.b` is one entry of the table `trl.a`."""
    merged = dict(base)
    for key, value in changes.items():
        if key.startswith("trl."):
            key, *path = key.split(".")
            for name in reversed(path):
                value = {name: value}
        both_are_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_are_tables else value
    return merged


def _validated(base: dict[str, Any], values: dict[str, Any]) -> Recipe:
    for key, value in values.items():
        if key not in Recipe.model_fields:
            raise InputError(f"There is no recipe key {key!r}.{suggestion(key, list(Recipe.model_fields))}")
        if isinstance(value, bool) and Recipe.model_fields[key].annotation is not bool:  # it would pass for 0 or 1
            raise InputError(f"{key} is not a switch, so it cannot be {str(value).lower()}.")
    try:
        recipe = Recipe(**_merged(base, values))
    except ValidationError as error:
        raise InputError("\n".join(map(_explain, error.errors()))) from None
    tuned = [key for key in recipe.model_dump(exclude_defaults=True) if key.startswith("eval_")]
    if tuned and not recipe.eval_dataset and set(tuned) & values.keys():
        raise InputError(f"{tuned[0]} needs held-out problems: set eval_dataset too.")
    return recipe


def parse_setting(setting: str) -> tuple[str, Any]:
    """`KEY=VALUE` from the command line. The value stays text, unless it is a TOML list or is for `trl.`."""
    key, equals, value = setting.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, not {setting!r}.")
    key = key.strip()
    if key.startswith("trl."):
        return key, _typed(value)
    is_free_text = key in ("system_prompt", "prompt_suffix") and not value.endswith('"]')
    try:
        return key, tomllib.loads(f"v = {value}")["v"] if value.startswith("[") and not is_free_text else value
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'--set {key}: a list is written ["a", "b"] or a,b ({error}).') from None


def _typed(text: str) -> Any:
    """A value in TOML or JSON, or else the text itself."""
    for read in (lambda: tomllib.loads(f"v = {text}")["v"], lambda: json.loads(text)):
        with contextlib.suppress(ValueError):
            return read()
    return {"True": True, "False": False}.get(text, text)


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
            cause = f"between double quotes, TOML reads a backslash in {key} as the start of a control character"
            raise InputError(f"{path}: {cause}. Use single quotes, as in '\\boxed{{}}', or double each backslash.")
    for key in values["trl"] if isinstance(values.get("trl"), dict) else []:
        if key == "preset" or (key in Recipe.model_fields and key not in trl_fields.OWNED):
            raise InputError(f"{path}: {key} stands below [trl], so TOML puts it in that table. Move it above.")
    preset = str(values.pop("preset", "laptop"))
    if preset not in PRESETS:
        raise InputError(f"{path}: there is no preset {preset!r}.{suggestion(preset, list(PRESETS))}")
    return preset, _anchored(values, path.parent)


def _where_defined(function: Any, key: str) -> Any:
    """A reward runs in another process, and perhaps on another machine, so it is passed as its file and name."""
    if not callable(function):
        return function
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if module and module.__name__ != "__main__" and getattr(module, name, None) is function:
        return f"{getattr(module, '__file__', '')}:{name}"
    name = name if name.isidentifier() else "score"
    raise InputError(
        f"Your {key} must run in another process, so it must be a top-level name in a file of its own. In a notebook, "
        f'start its cell with `%%writefile {key}.py`, put its imports there too, and pass {key}="{key}.py:{name}".'
    )


def _anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths among the values absolute, so that the recipe means the same from any directory."""

    def path(source: Any) -> Any:
        if not isinstance(source, str | Path) or source in ("", *BUILT_IN):
            return source
        found = folder / Path(source).expanduser()
        return str(found.resolve() if found.exists() else source)

    def code(source: Any) -> Any:
        file, colon, name = str(source).rpartition(":")
        return f"{path(file)}:{name}" if colon else source

    paths = {key: path(values[key]) for key in values.keys() & PATH_KEYS}
    sources = {key: _each(_listed(values[key]), code) for key in values.keys() & CODE_KEYS}
    return {**values, **paths, **sources}


def _listed(sources: Any) -> Any:
    """`boxed,a.py:score` as a list. A comma may also be part of a path."""
    parts = [part.strip() for part in sources.split(",")] if isinstance(sources, str) else []
    is_a_list = len(parts) > 1 and all(part in BUILT_IN or FILE_AND_NAME.fullmatch(part) for part in parts)
    return parts if is_a_list else sources


def suggestion(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _explain(error: Mapping[str, Any]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    return f"{error['loc'][0]}={error['input']!r}: {message}." if error["loc"] else message
