"""The keys of a recipe, which says everything about a run. The defaults are the `laptop` preset."""

import dataclasses
import enum
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, PrivateAttr, model_validator

from . import toys, trl_fields


class Is(enum.Flag):
    """What the rest of the kit must know about a key. `keys_that` lists the keys with one of these marks."""

    PATH = enum.auto()  # may name a file or folder of the user's
    CODE = enum.auto()  # may name the user's Python, as FILE.py:NAME
    READING = enum.auto()  # says which rows and columns of a data set are read
    FREE = enum.auto()  # may change on a resume: it says how a run is served, and not what it learns
    PRIVATE = enum.auto()  # names the user's machines or accounts, so it stays out of cards and reports
    CHORE = enum.auto()  # money, waits and accounts: no part of the experiment


def _split_list(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _split_words(value: Any) -> Any:
    return value.split() if isinstance(value, str) else value


def _split_flags(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _off_as_empty(value: Any) -> Any:
    return "" if value == "off" else value


_MOST = 10**9  # no size, time or price is meant to be larger, and far larger ones overflow
Count = Annotated[int, Field(ge=1, le=_MOST)]
CountOrOff = Annotated[int, Field(ge=0, le=_MOST)]
Positive = Annotated[float, Field(gt=0, le=_MOST)]
PositiveOrOff = Annotated[float, Field(ge=0, le=_MOST)]
Text = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Text], BeforeValidator(_split_list)]
Weights = Annotated[list[float], BeforeValidator(_split_list)]
Sources = Annotated[list[Text], BeforeValidator(_as_list)]
Flags = Annotated[list[Text], BeforeValidator(_split_flags)]
Requirement = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.\[\],<>=!~*+-]*$")]  # no pip option, path or URL
Requirements = Annotated[list[Requirement], BeforeValidator(_split_words)]

FILE_AND_NAME = re.compile(r".+\.py:\w+")
_DATA_PARALLEL_FLAG = re.compile("--data[-_]parallel|-dp")
_REWARDS = ("boxed", "brief")
BUILT_IN = (*_REWARDS, *toys.FOLDERS)

NCCL = "TRL would fall back to sending merged weights over NCCL, which separate machines cannot do here"


@dataclasses.dataclass(frozen=True)
class Copies:
    """A run's own copies of what its recipe names. They are read in place of the originals, which may be gone."""

    folder: Path | None = None  # the run's
    files: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # by key, or for code by FILE.py:NAME
    model_revision: str | None = None  # of a model on the Hub

    def without(self, names: Iterable[str]) -> "Copies":
        dropped = set(names)
        files = {name: file for name, file in self.files.items() if name not in dropped}
        return Copies(self.folder, files, None if "model" in dropped else self.model_revision)


class Recipe(BaseModel):
    """docs/recipes.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    _copies: Copies = PrivateAttr(default=Copies())

    # The task
    model: Annotated[Text, Is.PATH] = "toy"
    dataset: Annotated[Text, Is.PATH] = "toy"
    split: Annotated[Text, Is.READING] = "train"
    subset: Annotated[str, Is.READING] = ""
    prompt_column: Annotated[str, Is.READING] = ""
    answer_column: Annotated[str, Is.READING] = ""
    prompt_suffix: str = ""
    system_prompt: str = ""
    reward: Annotated[Text | list[Text], Is.CODE] = "boxed"
    reward_weights: Weights = []
    solved_by: str = ""
    tools: Annotated[Sources, Is.CODE] = []
    environment: Annotated[str, Is.CODE] = ""
    tool_timeout_s: Annotated[Positive, Is.FREE] = 30.0
    steps: Count = 60
    seed: int = Field(default=0, ge=0, lt=2**31)

    # Evaluation and records
    eval_dataset: Annotated[str, Is.PATH] = ""
    eval_split: Annotated[Text, Is.READING] = "test"
    eval_subset: Annotated[str, Is.READING] = ""
    eval_every: Annotated[CountOrOff, Is.FREE] = 50
    eval_samples: Count = 4
    eval_temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    keep_rollouts: Annotated[CountOrOff | Literal["all"], Is.FREE] = 2

    # The adapter
    rank: int = Field(default=1, ge=1, le=512)
    alpha: Count = 2
    target_modules: Names = Field(default=["all-linear"], min_length=1)
    use_dora: bool = False
    modules_to_save: Names = []
    init_adapter: Annotated[str, Is.PATH] = ""

    # The optimiser and the batch
    learning_rate: Positive = 3e-3
    adam_beta2: float = Field(default=0.95, gt=0, lt=1)
    group_size: int = Field(default=8, ge=2, le=4096)
    micro_batch: Count = 4
    accumulation: Count = 8
    token_budget: CountOrOff = 0
    gradient_checkpointing: Annotated[bool, Is.FREE] = False
    attention: Annotated[str, Is.FREE] = Field(default="", pattern=r"^(|sdpa|[\w.-]+/[\w.-]+(@[\w.-]+)?)$")
    fast_step: bool = False
    skip_zero_advantages: bool = False
    share_prompts: bool = False
    ranks: Count = 1
    checkpoint_every: Count = 50
    keep_checkpoints: Annotated[CountOrOff, Is.FREE] = 0
    trl: dict[str, JsonValue] = {}

    # Generation
    temperature: float = Field(default=1.0, ge=0.01, le=2)  # vLLM refuses more, and quietly raises less
    max_tokens: Count = 48
    context: Count = 256
    in_flight: Count = 64
    queue_size: Count = 64
    lookahead: CountOrOff = 0
    replicas: Annotated[int, Is.FREE] = Field(default=2, ge=1, le=64)
    engine: Literal["embedded", "vllm"] = "embedded"
    max_num_seqs: CountOrOff = 0
    token_time_s: float = Field(default=0.0, ge=0, le=1)
    data_parallel_size: Count = 1
    vllm_args: Annotated[Flags, Is.PRIVATE] = []
    routing: Literal["prefix", "published", "round_robin"] = "prefix"

    # Sync
    sync: Literal["pause", "overlap", "background"] = "overlap"
    transport: Annotated[Literal["bucket", "direct"], Is.FREE] = "bucket"
    sync_every: Count = 4
    max_staleness: CountOrOff = 4
    retry_s: Annotated[Positive, Is.FREE] = 0.25
    policy_check: Annotated[bool, Is.FREE] = True
    stall_s: Annotated[Positive, Is.FREE] = 10.0
    bucket_lag_s: float = Field(default=0.0, ge=0, le=120)

    # Where it runs
    backend: Literal["local", "jobs"] = "local"
    device: Literal["cpu", "cuda", "mps"] = "cpu"
    step_timeout_s: Annotated[PositiveOrOff, Is.FREE | Is.CHORE] = 0.0
    replica_urls: Annotated[Names, Is.FREE | Is.PRIVATE] = []
    replica_token_env: Annotated[str, Is.FREE | Is.PRIVATE] = ""
    trackio: Annotated[str, BeforeValidator(_off_as_empty), Is.PRIVATE] = ""

    # On Hugging Face Jobs
    trainer_flavor: Annotated[Text, Is.FREE] = "h200x2"
    replica_flavor: Annotated[Text, Is.FREE] = "h200"
    reshard_after_forward: Annotated[bool, Is.FREE] = False
    namespace: Annotated[str, Is.PRIVATE | Is.CHORE] = Field(default="", pattern=r"^[\w.-]*$")
    bucket: Annotated[str, Is.PRIVATE | Is.CHORE] = Field(default="lorasync", pattern=r"^\w[\w.-]*$")
    pip_packages: Annotated[Requirements, Is.FREE] = []
    max_cost_usd: Annotated[Positive, Is.FREE | Is.CHORE] = 5.0
    expected_step_s: Annotated[PositiveOrOff, Is.FREE | Is.CHORE] = 0.0
    scheduling_timeout_s: Annotated[int, Is.FREE | Is.CHORE] = Field(default=900, ge=5, le=43_200)
    poll_s: Annotated[float, Is.FREE | Is.CHORE] = Field(default=10.0, gt=0, le=60)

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
    def copies(self) -> Copies:
        """Empty, unless this is the recipe of a `RunFolder`."""
        return self._copies

    def with_copies(self, copies: Copies) -> Self:
        recipe = self.model_copy()
        recipe._copies = copies
        return recipe

    @property
    def model_source(self) -> str:
        """The folder or Hub name to load the model from, at `model_revision`."""
        return str(self._copies.files.get("model") or toys.file_for(self.model, toys.MODEL))

    @property
    def model_revision(self) -> str | None:
        """The commit of a Hub model that the run began with."""
        return self._copies.model_revision

    @property
    def dataset_source(self) -> str:
        return str(self._copies.files.get("dataset") or toys.file_for(self.dataset, toys.TRAIN))

    @property
    def init_adapter_source(self) -> str:
        return str(self._copies.files.get("init_adapter") or self.init_adapter)

    def code_file(self, label: str) -> Path:
        """The file to run for a FILE.py:NAME."""
        return self._copies.files.get(label) or Path(label.rpartition(":")[0])

    @property
    def rewards(self) -> list[str]:
        return [self.reward] if isinstance(self.reward, str) else self.reward

    @property
    def tool_sources(self) -> list[str]:
        return [toys.TOOLS.get(source, source) for source in self.tools]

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

    @property
    def held_out(self) -> "Recipe":
        """The held-out set as a task of its own: `dataset`, `temperature` and `group_size` are evaluation's."""
        temperature = self.temperature if self.eval_temperature is None else self.eval_temperature
        same_source = self.eval_dataset == self.dataset
        is_the_toys = self.eval_dataset == "toy" and self.dataset in toys.FOLDERS
        changes = {
            "dataset": toys.file_for(self.dataset if is_the_toys else self.eval_dataset, toys.HELD_OUT),
            "split": self.eval_split,
            "subset": self.eval_subset or (self.subset if same_source else ""),
            "temperature": temperature,
            "group_size": self.eval_samples if temperature else 1,  # every greedy try is the same
        }
        files = dict(self._copies.without(["dataset"]).files)
        if "eval_dataset" in files:
            files["dataset"] = files["eval_dataset"]
        copies = Copies(self._copies.folder, files, self.model_revision)
        return self.model_copy(update=changes).with_copies(copies)


def keys_that(mark: Is) -> set[str]:
    """The keys that have this mark, or any of several."""
    return {
        key
        for key, info in Recipe.model_fields.items()
        if any(isinstance(each, Is) and each & mark for each in info.metadata)
    }
