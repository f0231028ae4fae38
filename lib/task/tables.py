"""Reads the rows of a data set, from a file or the Hub, each with the place that an error should name.

`datasets` reads the Hub, but not the text formats: it guesses types, and would turn the answer 007 into 7.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError

MAX_FILE_BYTES = 512 << 20
SEPARATORS = ",;\t|"
LINES_BEFORE_A_HEADER = 10
LATEX_READ_AS_AN_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*(\\(?:[bf][a-z]+|times|theta|text\{))")

Rows = Iterator[tuple[str, Any]]


class Number(str):
    """A JSON number as it was typed: 1.50 must not become 1.5."""


class Header(NamedTuple):
    line: int  # from 1
    separator: str
    names: list[str]


def read_table(source: str | Path, known: Collection[str], split: str = "train", subset: str = "") -> Rows:
    """`known` holds column names in lower case. They tell a CSV file's header and separator."""
    path = Path(source)
    suffix = path.suffix.lower()
    if not path.is_file():
        if suffix in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx"):
            raise InputError(f"There is no file {source}.")
        return _hub(str(source), split, subset)
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} has {size >> 20:,} MiB, and the limit is {MAX_FILE_BYTES >> 20} MiB. Take a sample.")
    if suffix == ".parquet":
        return _parquet(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json(path)
    if suffix in (".csv", ".tsv", ".txt"):
        return _csv(path, known)
    raise InputError(f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file. Save it as one of those.")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def _json(path: Path) -> Rows:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text, parse_int=Number, parse_float=Number)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}, line {first_line + error.lineno - 1}: not JSON ({error.msg}). "
                "The file must hold one JSON object a line, or one list of objects."
            ) from None

    text = read_text(path)
    if latex := LATEX_READ_AS_AN_ESCAPE.search(text):
        line = text.count("\n", 0, latex.start()) + 1
        raise InputError(f"{path}, line {line}: JSON reads {latex[1]} as a control character. Double each backslash.")
    if text.lstrip().startswith("[") and text.lstrip()[1:].lstrip().startswith("{"):
        yield from ((f"row {number}", row) for number, row in enumerate(parse(text, 1), 1))
    else:
        yield from ((f"line {n}", parse(line, n)) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _csv(path: Path, known: Collection[str]) -> Rows:
    lines = io.StringIO(read_text(path)).readlines()
    first, separator, header = find_header(path, lines, known, " Name yours with prompt_column and answer_column.")
    reader, start = csv.reader(lines[first:], delimiter=separator, strict=True, skipinitialspace=True), first + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header names. Put quotes around text with {separator!r}")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells[: len(header)]] != header:
                yield f"line {start}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            start = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: not a valid CSV row: {error}.") from None


def find_header(path: Path, lines: list[str], known: Collection[str], hint: str = "") -> Header:
    """The early line with the most known names. A title above it may hold one too, but has fewer cells."""
    candidates = [
        (number, separator, [name.strip() for name in cells])
        for number, line in enumerate(lines[: LINES_BEFORE_A_HEADER + 1], 1)
        for separator in SEPARATORS
        for cells in csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True)
    ]
    found = [
        (len({name.lower() for name in names} & set(known)), sum(map(bool, names)), -line)
        for line, _, names in candidates
    ]
    if not found or not max(found)[0]:
        top = next((line.strip()[:200] for line in lines if line.strip()), "")
        raise InputError(
            f"{path}: no header names a column called {' or '.join(known)}. The file starts with {top!r}.{hint}"
        )
    number, separator, names = candidates[found.index(max(found))]
    while not names[-1]:
        names.pop()
    if twice := [name for name in names if name and [n.lower() for n in names].count(name.lower()) > 1]:
        raise InputError(f"{path}, line {number}: two columns are called {twice[0]!r}.")
    return Header(number, separator, names)


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _hub(name: str, split: str, subset: str) -> Rows:
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    if Path(name).is_dir() and not any(Path(name).rglob("*.parquet")):
        raise InputError(f"{name} is a folder with no Parquet files. Name the file in it.")
    try:
        dataset = load_dataset(name, subset or None, split=split)
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        raise InputError(f"{name} is not a file, and reading it as a Hub data set failed: {error}") from error
    yield from ((f"row {number}", row) for number, row in enumerate(dataset, 1))
