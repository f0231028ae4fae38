"""The bytes of the stand-in's buckets. They move through real `hf_xet`, with folders as its storage service."""

import itertools
import shutil

NO_BYTES = "0" * 64


class Xet:
    """Only one process can have a `local://` store open, so each transfer gets its own."""

    def __init__(self, folder):
        self._folders = (folder / str(number) for number in itertools.count())
        self._offered, self._written, self._session = next(self._folders), [], None

    def offer(self, contents):
        """Let clients download these. Returns their hashes."""
        if not contents:
            return []
        with self._xet().new_upload_commit(endpoint=f"local://{self._offered}") as commit:
            uploads = [commit.start_upload_bytes(content) for content in contents]
        return [upload.result().xet_info.hash for upload in uploads]

    def store_to_read(self):
        return f"local://{self._copy(self._offered)}"

    def store_to_write(self):
        self._written.append(next(self._folders))
        return f"local://{self._written[-1]}"

    def take(self, files):
        """Put the last upload's files at these paths, by their hashes. Of two uploads at once, one must try again."""
        from hf_xet import XetFileInfo

        for file in files:
            file.parent.mkdir(parents=True, exist_ok=True)
            if files[file] == NO_BYTES:
                file.write_bytes(b"")
        wanted = {file: xet_hash for file, xet_hash in files.items() if xet_hash != NO_BYTES}
        if not wanted:
            return
        with self._xet().new_file_download_group(endpoint=f"local://{self._copy(self._written[-1])}") as group:
            for file, xet_hash in wanted.items():
                group.start_download_file(XetFileInfo(xet_hash), str(file))

    def _copy(self, store):
        return shutil.copytree(store, next(self._folders))

    def _xet(self):
        from hf_xet import XetConfig, XetSession

        self._session = self._session or XetSession(config=XetConfig().with_config("telemetry.enabled", False))
        return self._session
