"""The replicas file: one URL a line, read at each poll so that replicas can join later."""

from pathlib import Path

from ..sync import Sync
from ..sync.checks import check_urls


class Roster:
    """Adds each usable URL of the file once, and warns once of each line that is not one."""

    def __init__(self, path: Path, sync: Sync) -> None:
        self._path, self._sync, self._fleet = Path(path), sync, sync.fleet
        self._previous_text = ""

    async def add_newcomers(self) -> None:
        for number, line in enumerate(self._finished_lines(), start=1):
            url = line.strip().rstrip("/")
            known = [replica.url for replica in self._fleet.replicas]
            if not url or url.startswith("#") or url in known:
                continue
            try:
                # The line is not quoted, because it may be a token pasted in the wrong file.
                if not url.startswith(("http://", "https://")) or len(url.split()) > 1:
                    raise ValueError("It must be one URL, such as http://127.0.0.1:8001.")
                check_urls([url])
                self._fleet.event("joined", self._sync.add(url), url=url)
            except ValueError as error:
                self._fleet.warn_once(f"Line {number} of {self._path} is ignored. {error}")

    def _finished_lines(self) -> list[str]:
        try:
            text = self._path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            self._fleet.warn_once(f"The replicas file cannot be read yet: {error}")
            return []
        unchanged = text == self._previous_text
        self._previous_text = text
        lines = text.split("\n")
        # A last line with no line break may be half written, so it must be seen twice.
        return lines if unchanged else lines[:-1]
