"""Finds the adapters that `adapters=` names, and checks that they read and write text as their base does."""

from dataclasses import replace
from functools import cache

from npgpt.binding.spec import ModelSpec, describe
from npgpt.checkpoints.locating import locate_adapter
from npgpt.errors import InvalidRequest
from npgpt.loading.defaults import generation_defaults
from npgpt.loading.options import LoadOptions
from npgpt.text.chat import load_chat_template, template_files
from npgpt.text.special_tokens import SpecialTokens
from npgpt.text.tokenizer import load_tokenizer

_SAMPLE = "It's 12345 °C:\n\n    Ünïcode, 文字!"  # shows how a text is split, and what is put around it


def with_named_adapters(base: ModelSpec, options: LoadOptions) -> ModelSpec:
    if options.adapters and base.adapter:
        raise InvalidRequest(f"{base.adapter.source.name} is applied to {base.source.name}, which rules out `adapters`")
    adapters, base_settings = {}, cache(lambda: _text_settings(base, options))
    for name, path in (options.adapters or {}).items():
        spec = describe(name, base.source, locate_adapter(path, options.adapter_revisions.get(name)))
        adapters[name] = spec = replace(spec, tokenizer=base.tokenizer, chat_template=base.chat_template)
        settings = _text_settings(spec, options) if spec.metadata_files != base.metadata_files else {}
        if own := [key for key, value in settings.items() if value != base_settings()[key]]:
            raise InvalidRequest(
                f"the adapter {name} has its own {', '.join(own)}, but all of `adapters` share the base's: load it "
                "alone, as `adapter`, or give the model one `tokenizer` and `chat_template` for all"
            )
    return replace(base, adapters=adapters) if adapters else base


def _text_settings(spec: ModelSpec, options: LoadOptions) -> dict[str, object]:
    """What a model's metadata files decide, however they were saved."""
    files = spec.metadata_files
    tokenizer, template = load_tokenizer(files), load_chat_template(files)
    return {
        "tokenizer": tokenizer
        and (tokenizer.encode(_SAMPLE), *map(tokenizer.token_bytes, range(tokenizer.vocab_size))),
        "chat template": template_files(files),
        "end tokens": set(SpecialTokens(files, tokenizer, template, spec.architecture.dims.vocab).chat_end),
        "sampling defaults": options.model_defaults and generation_defaults(files),
    }
