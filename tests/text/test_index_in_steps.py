"""The server's way of indexing a vocabulary, against llguidance's own reading of the tokenizer."""

import json

import pytest

from npgpt.errors import BadCheckpoint
from npgpt.text.constraints import Constraints
from npgpt.text.tokenizer import Tokenizer
from tests.support.tiny import TINY
from tests.text.cases import DEFINITIONS

TEXTS = ('{"name": "', " the river", "a\n\n  b", "日本🙂", "12,345}")


LLAMA = (TINY / "llama" / "tokenizer.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["tiny", "llama", "llama_without_start"])
def test_it_gives_the_same_vocabulary_and_never_has_llguidance_read_the_definition(name):
    tokenizer = Tokenizer(LLAMA if name == "tiny" else json.dumps(DEFINITIONS[name]))
    size, ends = tokenizer.vocab_size + 5, list(tokenizer.special_tokens.values())[-1:]

    def indexed(in_steps):
        constraints = Constraints(tokenizer, size, ends)
        constraints.index_in_steps = in_steps
        vocabulary = constraints.vocabulary
        tokens = [(vocabulary.decode_bytes([token]), vocabulary.is_special_token(token)) for token in range(size)]
        return tokens, vocabulary.eos_tokens, list(map(vocabulary.tokenize_str, TEXTS))

    expected = indexed(False)
    del tokenizer.definition
    assert indexed(True) == expected


def test_a_tokenizer_that_cannot_spell_every_text_is_still_refused():
    constraints = Constraints(Tokenizer(json.dumps(DEFINITIONS["metaspace"])), 300, [2])
    constraints.index_in_steps = True
    with pytest.raises(BadCheckpoint, match="llguidance can't use"):
        constraints.compile(regex="the")
