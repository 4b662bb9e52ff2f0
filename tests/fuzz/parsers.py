"""Every parser's targets, for test_damage.py and scripts/checks/fuzz.py."""

from tests.fuzz import bulk, engine, model_files, server, speech, text

PARSERS = {
    "torch": model_files.TORCH,
    "safetensors": model_files.SAFETENSORS,
    "gguf": model_files.GGUF,
    "packed": model_files.PACKED_AND_ADAPTERS,
    "configs": model_files.CONFIGS,
    "stored": model_files.STORED,
    "prefixes": engine.PREFIXES,
    "tokenizers": text.TOKENIZERS,
    "chat": text.CHAT,
    "requests": server.REQUESTS,
    "dialects": server.OTHER_DIALECTS,
    "serve-config": server.CONFIG,
    "batch-input": bulk.BATCH_INPUT,
    "batch-rows": bulk.BATCH_ROWS,
    "batch-output": bulk.BATCH_OUTPUT,
    "speech-files": speech.SPEECH_FILES,
    "speech-text": speech.SPEECH_TEXT,
}
TARGETS = {name: build for targets in PARSERS.values() for name, build in targets.items()}


def make_target(name, folder, backend="numpy"):
    return TARGETS[name](folder, model_files.runner(folder, backend))
