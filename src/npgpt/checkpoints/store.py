"""Where a model's files are kept."""

import hashlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from npgpt.checkpoints import layout
from npgpt.errors import NpgptError
from npgpt.system.files import MAX_JSON_BYTES, read_bytes, reading, refuse_lfs_pointer


class Store:
    """A local folder. The Hub's store adds files that are yet to be downloaded."""

    commit: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.sizes = list_files(folder)  # of every file, here or not

    def fetch(self, names: Iterable[str], progress: bool = False) -> None:
        """See that these files are in the folder."""

    def absent(self, names: Iterable[str]) -> list[str]:
        """Those that `fetch` would download."""
        return []

    def read(self, name: str, offset: int, count: int) -> bytes:
        """Part of a file, or less at its end. An absent file stays absent."""
        with reading(self.folder / name) as file:
            file.seek(offset)
            return file.read(count)

    def contents(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those of these small files that are here."""
        here = [name for name in names if name in self.sizes and not self.absent([name])]
        files = {name: read_bytes(self.folder / name, MAX_JSON_BYTES) for name in here}
        for name, data in files.items():
            refuse_lfs_pointer(data, self.folder / name)
        return files

    def weights(self) -> list[str]:
        return layout.choose_weights(self.sizes)

    def fingerprint(self, names: Collection[str]) -> str:
        digest = hashlib.sha256()
        for name in sorted(names):
            path = self.folder / name
            try:
                status = path.stat()
            except OSError:
                continue  # reading the tables will say so
            digest.update(os.fsencode(f"{path.resolve()}\0{status.st_size}\0{status.st_mtime_ns}\0"))
        return digest.hexdigest()[:40]


def list_files(folder: Path) -> dict[str, int]:
    """Regular files and links to them: reading a pipe that has a model file's name would never end."""
    try:
        with os.scandir(folder) as entries:
            return {each.name: os.path.getsize(each) for each in entries if os.path.isfile(each)}
    except OSError as error:
        raise NpgptError(f"can't read the folder {folder}: {error.strerror or error}") from error
