"""A Storage Bucket as the launcher sees it: through the Hub's API, not through a mount."""

import functools
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub.utils import disable_progress_bars

from ... import runfolder
from ...errors import InputError
from ...runfolder.seals import needed_sizes
from .hub import Hub, HubError


def run_path(run_id: str) -> str:
    """A run's folder in a bucket."""
    return f"runs/{run_id}"


class Bucket:
    """Paths are relative to the bucket's root, and every call is retried."""

    def __init__(self, hub: Hub, bucket_id: str) -> None:
        self._hub, self._api, self.id = hub, hub.api, bucket_id

    def create(self) -> None:
        """Buckets are public by default, and creating one that exists does not make it private."""
        self._hub.retried(lambda: self._api.create_bucket(self.id, private=True, exist_ok=True))
        if not self._hub.retried(lambda: self._api.bucket_info(self.id)).private:
            raise InputError(f"The bucket {self.id} is public. Make it private, or choose another: --set bucket=NAME")

    def sizes(self, paths: list[str]) -> dict[str, int]:
        """The files among these that have landed. Unlike a listing, this is never behind."""
        try:
            found = self._hub.retried(lambda: list(self._api.get_bucket_paths_info(self.id, paths)))
        except HubError as error:
            if error.status == 404:  # no bucket yet
                return {}
            raise
        return {file.path: file.size for file in found}

    def starting_with(self, prefix: str) -> list[str]:
        """The paths of files. The API matches a prefix as raw text, so `run1` also finds `run10`."""
        try:
            tree = self._hub.retried(lambda: list(self._api.list_bucket_tree(self.id, prefix, recursive=True)))
        except HubError as error:
            if error.status == 404:  # no bucket yet
                return []
            raise
        return [entry.path for entry in tree if entry.type == "file"]

    def files(self, folder: str) -> list[str]:
        """Relative to the folder."""
        paths = self.starting_with(folder)
        return [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]

    def upload(self, files: Mapping[str, Path | bytes]) -> None:
        add: list[Any] = [(content, path) for path, content in files.items()]
        with disable_progress_bars():  # a dozen for each batch, even in a log
            self._hub.retried(lambda: self._api.batch_bucket_files(self.id, add=add), timeout_s=None)
        if missing := sorted(files.keys() - self.sizes(list(files)).keys()):  # a batch can fail in part
            raise HubError(f"These files did not reach {self.id}: {', '.join(missing)}")

    def download(self, files: Mapping[str, Path]) -> None:
        pairs: list[Any] = list(files.items())
        download = functools.partial(self._api.download_bucket_files, self.id, pairs, raise_on_missing_files=True)
        with disable_progress_bars():
            self._hub.retried(download, timeout_s=None)

    def delete(self, paths: list[str]) -> None:
        self._hub.retried(lambda: self._api.batch_bucket_files(self.id, delete=paths))

    def read_json(self, path: str) -> Any:
        """None if the file is not there."""
        if not self.sizes([path]):
            return None
        with tempfile.TemporaryDirectory() as folder:
            self.download({path: Path(folder, "file")})
            return json.loads(Path(folder, "file").read_text())

    def is_complete(self, folder: str) -> bool:
        manifest = self.read_json(f"{folder}/{runfolder.MANIFEST}") or {}
        wanted = {f"{folder}/{name}": size for name, size in needed_sizes(manifest).items()}
        return bool(wanted) and self.sizes(list(wanted)) == wanted
