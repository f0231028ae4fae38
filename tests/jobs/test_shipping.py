"""A Job has only the code zip, so that must hold both packages, and the data files which their modules read."""

import io
import subprocess
import sys
import zipfile

from lorakit.launch.jobs.shipping import code_zip

PROGRAM = """
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from lorakit.launch import in_job, rehearsal
from lorakit.task import card
import lorasync.proxy.command
print(card.__file__, lorasync.proxy.command.__file__)
"""


def test_a_jobs_programs_import_from_the_zip_alone(tmp_path):
    zipfile.ZipFile(io.BytesIO(code_zip())).extractall(tmp_path)
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    expected = [str(tmp_path / name) for name in ("lorakit/task/card.py", "lorasync/proxy/command.py")]
    assert done.stdout.split() == expected, done.stderr
