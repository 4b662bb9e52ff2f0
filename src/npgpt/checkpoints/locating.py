import os
from pathlib import Path
from npgpt.checkpoints import layout
from npgpt.checkpoints.folder import FolderSource
from npgpt.checkpoints.source import Source
from npgpt.checkpoints.store import Store
from npgpt.errors import NpgptError


def locate(model: str | os.PathLike[str], revision: str | None = None, nibble_order: str | None = None) -> Source:
    name = os.fspath(model)
    path = Path(name).absolute()
    if path.is_file():
        return FolderSource(name, Store(path.parent), [path.name])
    if not path.is_dir():
        repo = Path.home() / ".cache/huggingface/hub" / ("models--" + name.replace("/", "--"))
        if not repo.is_dir():
            raise NpgptError(f"{name} not found")
        path = repo / "snapshots" / (repo / "refs/main").read_text()
    store = Store(path)
    return FolderSource(name, store, layout.choose_weights(store.sizes))
