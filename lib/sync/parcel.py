"""An adapter's two files, held still for direct delivery."""

import hashlib
import secrets
import tempfile
import weakref
from pathlib import Path

from .receiver import CONFIG, WEIGHTS

PIECE_BYTES = 512 << 10


class Parcel:
    """A copy of the weights and then the configuration, in a file without a name. Making one blocks.

    A replica may need a version long after its load, by when the folder may be gone or hold other weights.
    """

    def __init__(self, folder: str) -> None:
        self.id = secrets.token_hex(8)  # never used again, so a late request cannot touch another version
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._digest = hashlib.sha256()
        self.weights_bytes = self._append(Path(folder, WEIGHTS))
        self.size = self._append(Path(folder, CONFIG))
        self.sha256 = self._digest.hexdigest()

    @property
    def offsets(self) -> range:
        return range(0, self.size, PIECE_BYTES)

    def piece(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(PIECE_BYTES)

    def _append(self, path: Path) -> int:
        """Returns the size so far."""
        if not path.is_file():  # opening a pipe would never return
            raise FileNotFoundError(f"there is no file {path} on the proxy's machine")
        with path.open("rb") as source:
            while block := source.read(PIECE_BYTES):
                self._digest.update(block)
                self._file.write(block)
        self._file.flush()
        return self._file.tell()
