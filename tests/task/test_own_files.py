"""Which of the user's files go with their code, and which stay behind."""

import pytest

from lorakit.errors import InputError
from lorakit.launch import load_recipe
from lorakit.task.own_files import MOST_BYTES, own_files

BESIDE = ["words.txt", "token", "data/a.txt", "data/b.csv", "data/deep/c.txt", "data/.hidden", ".env", "score.json"]
BESIDE += ["runs/old/run.json", "unused.py", "../secret.txt"]
ALL_DATA = {"data/a.txt", "data/b.csv", "data/deep/c.txt"}


def shipped(tmp_path, source, main="score.py", **more):
    folder = tmp_path / "my [project]"
    for name, text in (dict.fromkeys(BESIDE, "") | {main: source} | more).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "outside.txt").symlink_to(tmp_path / "secret.txt")
    files = own_files(load_recipe(reward=f"{folder}/{main}:score")).files
    return {file.relative_to(folder).as_posix() for file in files.values()} - {main}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("open(Path(__file__).with_name('words.txt')); row = {'data': 1, 'token': 2}; row['token']", {"words.txt"}),
        ("HERE = Path(__file__).resolve().parent\nopen(HERE / 'data' / 'a.txt')", {"data/a.txt"}),
        ("DATA: Path = Path(__file__).parents[0] / 'data'\nopen(DATA / 'b.csv')", {"data/b.csv"}),
        ("DATA = Path(__file__).parent / 'data'\nlist(DATA.iterdir())", ALL_DATA),
        ("def f(x): return (Path(__file__).parent / 'data' / f'{x}.txt').read_text()", {"data/a.txt"}),
        ("open(os.path.join(os.path.dirname(os.path.abspath(__file__)), 'data', 'a.txt'))", {"data/a.txt"}),
        ("open(f'{os.path.dirname(__file__)}/words.txt')", {"words.txt"}),
        ("open(os.path.dirname(__file__) + '/words.txt')", {"words.txt"}),
        ("NAME = 'words.txt'\nTEXT = Path(__file__).with_name(NAME).read_text()", {"words.txt"}),
        ("for n in ('words.txt', 'data/b.csv'): open(Path(__file__).parent / n)", {"words.txt", "data/b.csv"}),
        ("open(Path(__file__).with_suffix('.json'))", {"score.json"}),
        ("[open(f) for f in Path(__file__).parent.glob('data/*.csv')]", {"data/b.csv"}),
        ("list((Path(__file__).parent / 'data').rglob('*.txt'))", {"data/a.txt", "data/deep/c.txt"}),
        ("class A:\n def f(self):\n  self.p = Path(__file__).parent\n  open(self.p / 'words.txt')", {"words.txt"}),
        ("sys.path.insert(0, str(Path(__file__).parent)); 'token'", set()),
        ("def f(x): return open(Path(__file__).parent / x)", set()),
        ("for n in ('.env', 'outside.txt', 'runs', '../secret.txt'): open(Path(__file__).parent / n)", set()),
        ("def f(x): return open(Path(__file__).parent.parent / x)", set()),
        ("def f(x, y): return open(Path(__file__).parent.parent / x / y)", set()),
        ("def f(n): open(Path(__file__).parent / n)\ndef g(r): [r[n] for n in ('data', 'token')]", set()),
        ("def f(n): open(Path(__file__).parent / n)\nf('words.txt')", {"words.txt"}),
        ("open('words.txt'); log(__file__, 'token')", set()),
    ],
)
def test_only_a_path_that_is_built_from_the_files_own_goes(tmp_path, source, expected):
    assert shipped(tmp_path, source) == expected


def test_what_it_imports_goes_and_so_does_what_that_reads(tmp_path):
    more = {"helpers.py": "from pack import deep\nHERE = Path(__file__).parent", "pack/__init__.py": ""}
    more["pack/deep.py"] = "import os"
    source = "from helpers import HERE\nopen(HERE / 'words.txt')"
    assert shipped(tmp_path, source, **more) == {*more, "words.txt"}


def test_a_file_in_a_package_brings_the_package(tmp_path):
    more = {"pack/__init__.py": "", "pack/util.py": ""}
    assert shipped(tmp_path, "from .util import x", main="pack/score.py", **more) == set(more)


def test_files_past_the_limit_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"huge\.csv.*20 MB"):
        shipped(tmp_path, "open(Path(__file__).with_name('huge.csv'))", **{"huge.csv": "x" * MOST_BYTES})
