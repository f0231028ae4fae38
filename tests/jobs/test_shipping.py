"""A Job has only the code zip, so that must hold the data files which its modules read."""

import io
import subprocess
import sys
import zipfile

from lorakit.launch.jobs.shipping import code_zip


def test_a_jobs_programs_import_from_the_zip_alone(tmp_path):
    zipfile.ZipFile(io.BytesIO(code_zip())).extractall(tmp_path)
    code = "from lorakit.launch.jobs import inside, rehearsal; from lorakit.task import card; print(card.__file__)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == str(tmp_path / "lorakit/task/card.py"), done.stderr
