"""What an adapter or a caller may put in place of a model's own tokenizer and chat template."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from npgpt.checkpoints.locating import find_files
from npgpt.checkpoints.store import CHAT_TEMPLATE_FILES, TOKENIZER_FILES
from npgpt.errors import BadCheckpoint, InvalidRequest
from npgpt.system.files import MAX_JSON_BYTES, read_bytes, read_text
from npgpt.text.chat import TEMPLATE_FILES, load_chat_template, template_files
from npgpt.text.tokenizer_files import SENTENCEPIECE_FILES, TOOL_TEMPLATE, json_object, tokenizer_origin


def with_adapter_files(files: Mapping[str, bytes], own: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return a base's metadata files under an adapter's `own` tokenizer and generation config."""
    outdated: tuple[str, ...] = ()
    if any(name in own for name in ("tokenizer.json", "vocab.json", "vocab.txt", *SENTENCEPIECE_FILES)):
        outdated = TOKENIZER_FILES
    elif json_object(own, "tokenizer_config.json").get("chat_template"):
        outdated = CHAT_TEMPLATE_FILES
    elif "chat_template.jinja" in own:
        outdated = (TOOL_TEMPLATE,)
    return {name: data for name, data in files.items() if name not in outdated} | dict(own)


def with_tokenizer(files: Mapping[str, bytes], tokenizer: str | os.PathLike[str]) -> dict[str, bytes]:
    """Return a model's metadata files with another's tokenizer. The chat template stays, if that one brings none."""
    store, file = find_files(tokenizer, tokenizer_only=True)
    new = store.contents(TOKENIZER_FILES)
    if file and file.endswith((".json", ".model")) and "config" not in file and file != "vocab.json":
        store.fetch([file])  # the tokenizer itself, whatever else is beside it
        new = {name: data for name, data in new.items() if name not in ("tokenizer.json", "merges.txt")}
        new[f"tokenizer{Path(file).suffix}"] = read_bytes(store.folder / file, MAX_JSON_BYTES, BadCheckpoint)
    if tokenizer_origin(new) is None:
        raise BadCheckpoint(
            f"{os.fspath(tokenizer)} has no tokenizer: expected tokenizer.json, vocab.json with merges.txt, "
            "tokenizer.model or vocab.txt"
        )
    if not load_chat_template(new).available:
        new |= {name: files[name] for name in CHAT_TEMPLATE_FILES if name in files}
        if template := json_object(files, "tokenizer_config.json").get("chat_template"):
            new["chat_template.json"] = json.dumps({"chat_template": template}).encode()
    return {name: data for name, data in files.items() if name not in TOKENIZER_FILES} | new


def with_chat_template(files: Mapping[str, bytes], file: str | os.PathLike[str]) -> dict[str, bytes]:
    """Return a model's metadata files with the template in a Jinja file, or in the "chat_template" of a JSON file."""
    path = Path(os.path.expanduser(file))
    if not os.path.isfile(path):
        raise InvalidRequest(f"chat_template must be the name of a file, and {os.fspath(file)!r:.200} is none")
    name = "chat_template.json" if path.suffix.lower() == ".json" else TEMPLATE_FILES["default"]
    data = read_text(path, MAX_JSON_BYTES).encode()
    try:
        chosen = template_files({name: data})
        if not chosen.get(TEMPLATE_FILES["default"], b"").strip():
            raise InvalidRequest(f"{path} holds no chat template")
        load_chat_template(chosen).check()
    except BadCheckpoint as error:
        raise InvalidRequest(f"{path}: {error}") from error
    return {name: data for name, data in files.items() if name not in TEMPLATE_FILES.values()} | chosen
