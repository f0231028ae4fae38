"""Reads the rows of a data set, from a file or the Hub, each with the place that an error should name.

`datasets` reads the Hub, but not the text formats: it guesses types, and would turn the answer 007
into 7.
"""

import csv
import itertools
import json
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError

MAX_FILE_BYTES = 512 << 20
SEPARATORS = ",;\t|"
LINES_BEFORE_A_HEADER = 10
MAX_DEPTH = 32
_LATEX = (  # the commands that start as one of JSON's escapes does
    r"frac|forall|fbox|flat\b|frown|boxed|begin|beta|binom|bar\b|bf\b|big|bmod|bold|bot\b|bullet|backslash"
    r"|times|theta|tfrac|text\{|right\b"
)
LATEX_READ_AS_AN_ESCAPE = re.compile(rf"(?<!\\)(?:\\\\)*(\\(?:{_LATEX}))")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_LINE = re.compile(r".*\n|.+")  # `splitlines` would also cut at characters that a cell may hold

Rows = Iterator[tuple[str, Any]]


class Number(str):
    """A JSON number as it was typed: 1.50 must not become 1.5."""


class Header(NamedTuple):
    """Where a CSV file names its columns."""

    line: int  # from 1
    separator: str
    names: list[str]


def read_table(
    source: str | Path,
    known: Collection[str],
    split: str = "train",
    subset: str = "",
) -> Rows:
    """`known` holds column names in lower case. They tell a CSV file's header and separator."""
    path = Path(source)
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix in (*SUFFIXES, ".xlsx"):
            raise InputError(f"There is no file {source}.")
        batches = _hub(str(source), split, subset).with_format("arrow").iter(1024)
        return _numbered(_arrow(batches, known))
    _refuse_a_slice(path, split)
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} has {size >> 20:,} MiB, and the limit is {MAX_FILE_BYTES >> 20} MiB. Take a sample.")
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file. Save it as one of those.")
    if suffix == ".parquet":
        return _parquet(path, known)
    return _json(path) if "json" in suffix else _csv(path, known)


def _refuse_a_slice(source: str | Path, split: str) -> None:
    """Only `load_dataset` knows `train[:80%]`.

    A split's bare name means nothing to a file, which is read whole.
    """
    if not re.fullmatch(r"[\w.-]+", split):
        raise InputError(
            f"{source} is read whole, so the split {split!r} cannot be taken from it. "
            "Save each part as a file of its own, for dataset and eval_dataset, and leave split and eval_split out."
        )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def plain(value: Any, depth: int = 0) -> Any:
    """A cell as JSON can hold it.

    Raises ValueError if it is too deep to be sent to another process.
    """
    if isinstance(value, Number):
        return json.loads(value)
    if type(value) is str:
        return sys.intern(value)  # most such columns repeat a few labels
    if value is None or isinstance(value, int | float):
        return value
    if depth == MAX_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} levels deep.")
    if isinstance(value, dict):
        return {sys.intern(str(key)): plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each, depth + 1) for each in value]
    return str(value)


def _json(path: Path) -> Rows:
    decoder = json.JSONDecoder(parse_int=Number, parse_float=Number)

    def parse(text: str, first_line: int) -> Any:
        if "\\" in text and (latex := LATEX_READ_AS_AN_ESCAPE.search(text)):
            line = first_line + text.count("\n", 0, latex.start())
            problem = f"JSON reads {latex[1]} as a control character. Double each backslash."
            raise InputError(f"{path}, line {line}: {problem}")
        try:
            return decoder.decode(text)
        except RecursionError:
            raise InputError(f"{path}, line {first_line}: the JSON is nested too deeply to read.") from None
        except json.JSONDecodeError as error:
            cause = f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg})."
            raise InputError(f"{cause} The file must hold one JSON object a line, or one list of objects.") from None

    content = read_text(path)
    if re.match(r"\s*\[\s*\{", content):
        return _numbered(parse(content, 1))
    lines = enumerate((line[0].rstrip() for line in _LINE.finditer(content)), 1)
    return ((f"line {number}", parse(line, number)) for number, line in lines if line)


def _csv(path: Path, known: Collection[str]) -> Rows:
    lines = (line[0] for line in _LINE.finditer(read_text(path)))
    top = list(itertools.islice(lines, LINES_BEFORE_A_HEADER + 1))
    hint = " Name yours with prompt_column and answer_column."
    first, separator, header = find_header(path, top, known, hint)
    body = itertools.chain(top[first:], lines)
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=True)
    start = first + 1  # a row may span lines
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped[len(header) :]):
                raise csv.Error(f"it has more cells than the header names. Put quotes around text with {separator!r}")
            repeats_the_header = stripped[: len(header)] == header
            if any(stripped) and not repeats_the_header:
                row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
                yield f"line {start}", row
            start = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: not a valid CSV row: {error}.") from None


def find_header(path: Path, lines: list[str], known: Collection[str], hint: str = "") -> Header:
    """The early line with the most known names.

    A title above it may hold one too, but has fewer cells.
    """
    candidates = [
        Header(number, separator, [name.strip() for name in cells])
        for number, line in enumerate(lines[: LINES_BEFORE_A_HEADER + 1], 1)
        for separator in SEPARATORS
        for cells in csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    ]

    def known_names(header: Header) -> int:
        return len({name.lower() for name in header.names} & set(known))

    if not any(map(known_names, candidates)):
        top = next((line.strip()[:200] for line in lines if line.strip()), "")
        wanted = " or ".join(known)
        raise InputError(f"{path}: no header names a column called {wanted}. The file starts with {top!r}.{hint}")
    header = max(candidates, key=lambda header: (known_names(header), sum(map(bool, header.names))))
    while not header.names[-1]:
        header.names.pop()
    lowered = [name.lower() for name in header.names]
    for name in filter(None, header.names):
        if lowered.count(name.lower()) > 1:
            raise InputError(f"{path}, line {header.line}: two columns are called {name!r}.")
    return header


def _numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _parquet(path: Path, known: Collection[str]) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        yield from _numbered(_arrow(batches, known))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None


def _arrow(batches: Iterable[Any], known: Collection[str]) -> Iterator[dict[str, Any]]:
    """Arrow gives all objects of a column the same keys.

    In prompts and answers, those that it filled are taken out.
    """
    padded = {name.partition(".")[0] for name in known}
    for batch in batches:
        columns = [(field.name, field.type, field.name.strip().lower() in padded) for field in batch.schema]
        for row in batch.to_pylist(maps_as_pydicts="lossy"):
            yield {name: _as_written(row[name], kind, unpad) for name, kind, unpad in columns}


def _as_written(value: Any, kind: Any, unpad: bool) -> Any:
    if isinstance(value, list):
        return [_as_written(each, getattr(kind, "value_type", None), unpad) for each in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        kept = [field for field in kind.fields if not (unpad and value[field.name] is None)]
        return {field.name: _as_written(value[field.name], field.type, unpad) for field in kept}
    return json.loads(value) if value and getattr(kind, "extension_name", "") == "arrow.json" else value


def _hub(name: str, split: str, subset: str) -> Any:
    from datasets import DatasetDict, load_dataset, load_from_disk
    from datasets.exceptions import DatasetsError

    is_saved = any(Path(name, file).is_file() for file in ("state.json", "dataset_dict.json"))
    if Path(name).is_dir() and not is_saved and not any(Path(name).rglob("*.parquet")):
        raise InputError(f"{name} is a folder with no Parquet files. Name the file in it.")
    if is_saved:
        _refuse_a_slice(name, split)
    try:
        found = load_from_disk(name) if is_saved else load_dataset(name, subset or None, split=split)
    except (OSError, ValueError, KeyError, RuntimeError, DatasetsError) as error:
        kind = "folder from save_to_disk" if is_saved else "Hub data set"
        raise InputError(f"{name} is not a file, and reading it as a {kind} failed: {error}") from error
    if isinstance(found, DatasetDict) and split not in found:
        raise InputError(f"{name} has no split {split!r}. Set split to one of {list(found)}.")
    return found[split] if isinstance(found, DatasetDict) else found
