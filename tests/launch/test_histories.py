"""Random histories of a run, in a folder and in a bucket. Nothing of the user's is lost, and no step counts twice."""

import os
import random
import shutil
from collections import Counter

import pytest

from lorakit.errors import InputError, RunError
from lorakit.launch import load_recipe, prepare, run
from lorakit.runfolder import RunFolder, read_rows
from lorakit.runfolder.files import files_in
from support import TOY_ON_JOBS, pretend
from support.pretend import WEIGHTS, Killed

SEEDS = int(os.environ.get("LORASYNC_HISTORY_SEEDS", 10))
SOURCES = {"folder": "laptop", "bucket": TOY_ON_JOBS}
SETTINGS = {"checkpoint_every": 2, "keep_checkpoints": 2}


class History:
    """A user, and what they have a right to find afterwards."""

    def __init__(self, seed, source, home, monkeypatch):
        self.random, self.source, self.home = random.Random(seed), source, home
        self.out, self.steps, self.log = home / "run", 3, []
        self.owed = set()  # the contents of the user's files, and of finished adapters
        self.renames_left = None
        self.bucket = pretend.install(monkeypatch, home, self._train)
        monkeypatch.setattr(os, "replace", self._or_killed(os.replace))

    def _train(self, run):
        pretend.train(run, lambda step: self.random.random() < 0.5)

    def _or_killed(self, rename):
        """Every change to a run ends in a rename, so that is where a kill can fall."""

        def counted(*paths):
            if self.renames_left is not None:
                self.renames_left -= 1
                if self.renames_left == -1:
                    raise Killed
            rename(*paths)

        return counted

    def train(self):
        try:
            run(load_recipe(self.source, steps=self.steps, **SETTINGS), self.out, yes=True, say=str)
        except InputError as error:
            assert "steps cannot be" in str(error) or "has lost checkpoint" in str(error)
            return "refused"
        except (Killed, RunError):
            assert self.renames_left is not None and self.renames_left < 0
            return "killed"
        assert (self.out / "final-adapter" / WEIGHTS).read_text().startswith(f"step {self.steps},")
        for name in ("metrics.jsonl", "rollouts.jsonl", "eval.jsonl"):
            assert [row["step"] for row in read_rows(self.out / name)] == list(range(1, self.steps + 1)), name
        self.owed |= {file.read_bytes() for file in self.out.glob(f"*-adapter/{WEIGHTS}")}
        return "finished"

    def kill(self):
        if RunFolder(self.out).final_step >= self.steps:  # there must be something to cut short
            self.steps = RunFolder(self.out).final_step + self.random.randint(1, 5)
        self.renames_left = self.random.randrange(self.random.choice([10, 30, 60]))
        outcome = self.train()
        self.renames_left = None
        return outcome

    def change_steps(self):
        self.steps = max(1, self.steps + self.random.choice([-3, -1, 1, 2, 3, 4]))

    def ask_for_the_earlier_steps(self):
        self.steps = RunFolder(self.out).final_step or self.steps

    def edit_the_card(self):
        for card in self._some(self._visible("**/README.md")):
            self.owed.discard(card.read_bytes())
            same_size = str(self.random.random())[2:].encode()[: card.stat().st_size]
            self._write(card, self.random.choice([same_size, f"Licence {self.random.random()}".encode()]))

    def add_a_file(self):
        for folder in self._some([self.out, *filter(os.path.isdir, self._visible("**/*"))]):
            self._write(folder / f"notes-{len(self.log)}.txt", f"Mine {self.random.random()}".encode())

    def delete_checkpoints(self):
        places = [self.out, *self.bucket.root.glob("runs/*")]
        for place in self.random.sample(places, self.random.randint(1, len(places))):
            for checkpoint in place.glob("checkpoint-*"):
                self.owed -= {file.read_bytes() for file in files_in(checkpoint).values() if file.name != WEIGHTS}
                shutil.rmtree(checkpoint)

    def move(self):
        self.out = self.out.rename(self.home / f"moved-{len(self.log)}")

    def clean_the_bucket(self):
        self.bucket.clean()

    def _some(self, paths):
        return [path for path in paths if self.random.random() < 0.4]

    def _visible(self, pattern):
        return sorted(path for path in self.out.glob(pattern) if "/." not in f"/{path.relative_to(self.out)}")

    def _write(self, file, content):
        file.write_bytes(content)
        self.owed.add(content)

    def play(self, moves):
        often = [self.train, self.kill, self.change_steps]
        others = [self.edit_the_card, self.add_a_file, self.ask_for_the_earlier_steps]
        others += [self.delete_checkpoints, self.move, self.clean_the_bucket]
        for _ in range(moves):
            move = self.random.choice(often * 3 + others)
            self.log.append(move.__name__)
            self.log.append(move())
            assert self.owed <= {file.read_bytes() for file in files_in(self.out).values()}


@pytest.mark.parametrize("storage", SOURCES)
def test_no_users_file_or_finished_adapter_is_lost_and_each_step_is_recorded_once(storage, tmp_path, monkeypatch):
    new_run = prepare.prepare(load_recipe(SOURCES[storage], steps=3, **SETTINGS), tmp_path / "new").path
    monkeypatch.setattr(prepare, "environment", dict)  # it reads every installed package
    outcomes, went_on = Counter(), 0
    for seed in range(SEEDS):
        with monkeypatch.context() as patch:
            history = History(seed, SOURCES[storage], tmp_path / str(seed), patch)
            shutil.copytree(new_run, history.out)
            try:
                history.play(30)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {list(filter(None, history.log))}") from error
        outcomes.update(history.log)
        went_on += any(history.out.glob("ended-at-*"))
    assert min(outcomes["finished"], outcomes["killed"], outcomes["refused"]) > SEEDS / 2 and went_on > SEEDS / 4
