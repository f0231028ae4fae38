"""The three files of notebooks/by_hand, and the stand-in that launch.py is rehearsed against."""

import json
import sys
from types import SimpleNamespace

from lorakit.local import toy

from . import ROOT
from .commands import Command
from .stand_in_hub import StandInHub

FOLDER = ROOT / "notebooks/by_hand"
TOY_FLAGS = ["--use_cpu", "--data", toy.FILES]


class PlainHub(StandInHub):
    """For a launcher that has none of the kit's labels. It installs nothing."""

    def __init__(self, folder):
        super().__init__(folder)
        self.namespace, self.pip_python = "me", "true"

    async def _submit(self, request):
        body = await request.json()
        body["labels"]["lorasync-job"] = body["labels"]["name"]  # by which the stand-in knows a Job
        if body["command"][0] == "bash":  # here all Jobs share one loopback, so the proxy needs a free port
            port = next(self.ports)
            script = body["command"][-1].replace("--port 8000 ", f"--port {port} ")
            body["command"][-1] = script.replace("127.0.0.1:8000 ", f"127.0.0.1:{port} ")

        async def changed():
            return body

        return await super()._submit(SimpleNamespace(json=changed))

    def launch(self, *flags, minutes=20, yes=True, nohup=False):
        arguments = ["--minutes", minutes, *["--yes"] * yes, "--model", toy.MODEL, "--", *flags]
        self.folder.mkdir(exist_ok=True)
        program = ["nohup"] * nohup + [sys.executable, FOLDER / "launch.py"]
        return Command(self.folder / "launch.log", *arguments, program=program, env=self.env, cwd=self.folder)

    def run_folder(self):
        (folder,) = self.bucket_folder("me/by-hand").iterdir()
        return folder


def history(out, steps):
    """What TRL logged at each step."""
    return json.loads((out / f"checkpoint-{steps}/trainer_state.json").read_text())["log_history"]
