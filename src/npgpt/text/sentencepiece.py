"""Reads SentencePiece's tokenizer.model, a protocol buffer, and describes it as a tokenizer.json does."""

import base64
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from npgpt.errors import BadCheckpoint
from npgpt.text.tokenizer_steps import CONTROL, NORMAL, SPACE, UNKNOWN, USER_DEFINED, metaspace, piece_decoder, split

_UNIGRAM, _BPE = 1, 2  # types of model
_LONGEST_PIECE = 256


class _Piece(NamedTuple):
    text: str
    score: float
    type: int


def read_sentencepiece(data: bytes, origin: str, legacy: bool) -> tuple[dict[str, Any], list[str]]:
    """Return a model's definition, and its user-defined pieces, which are never split nor joined with others.

    With `legacy`, the text after each special token starts with a space, as the whole text does.
    The fields' numbers are those of sentencepiece_model.proto.
    """
    try:
        fields = list(_fields(data))
        pieces = [_piece(dict(_fields(entry))) for number, entry in fields if number == 1]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (2, 3))
        charsmap = b"" + normalizer.get(2, b"")  # a TypeError if it is a number
        unknown = [piece.type for piece in pieces].index(UNKNOWN)
    except (LookupError, ValueError, TypeError, AttributeError, struct.error) as error:
        raise BadCheckpoint(
            f"{origin} is damaged, or is not SentencePiece's: put the model's tokenizer.json beside it"
        ) from error
    kind = trainer.get(3, _UNIGRAM)
    if kind not in (_UNIGRAM, _BPE) or trainer.get(24):
        raise BadCheckpoint(f"{origin}: only unigram and BPE models whose spaces start words are supported")

    dummy_prefix, trims_spaces = normalizer.get(3, True), normalizer.get(4, True)
    steps = piece_steps(charsmap, trims_spaces, dummy_prefix, legacy)
    if whole := [piece.text for piece in pieces if piece.type == USER_DEFINED]:
        longest_first = sorted(whole, key=len, reverse=True)
        steps["pre_tokenizer"]["pretokenizers"].append(split("|".join(map(re.escape, longest_first))))
    if kind == _UNIGRAM:
        model = {"type": "Unigram", "vocab": [piece[:2] for piece in pieces], "unk_id": unknown}
    else:
        model = {
            "type": "BPE",
            "vocab": {piece.text: index for index, piece in enumerate(pieces)},
            "merges": merges({piece.text: piece.score for piece in pieces if piece.type == NORMAL}),
            "unk_token": pieces[unknown].text,
            "fuse_unk": True,
            "ignore_merges": bool(whole),
        }
    model["byte_fallback"] = bool(trainer.get(35))
    special = (index for index, piece in enumerate(pieces) if piece.type in (UNKNOWN, CONTROL))
    added = [{"id": index, "content": pieces[index].text, "special": True} for index in special]
    return {"version": "1.0", "added_tokens": added, **steps, "model": model}, whole


def piece_steps(charsmap: bytes, trims_spaces: bool, dummy_prefix: bool, legacy: bool) -> dict[str, Any]:
    """Return the steps of a tokenizer.json that do what SentencePiece's normaliser does, and undo it."""
    precompiled = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    normalizers = [precompiled] if charsmap else []
    if trims_spaces:
        normalizers += [_replace(r"\A +| +\z", ""), _replace(" {2,}", " ")]
    normalizers.append(_replace(" ", SPACE))
    if dummy_prefix and legacy:  # Metaspace alone adds no space before a space
        normalizers.append(_replace(rf"\A{SPACE}", 2 * SPACE))
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [metaspace(dummy_prefix, legacy)]},
        "decoder": piece_decoder(dummy_prefix),
    }


def merges(scores: Mapping[str, float]) -> list[list[str]]:
    """Derive BPE's merges: SentencePiece joins the two neighbours that make the piece with the best score."""
    return [
        [piece[:cut], piece[cut:]]
        for piece in sorted(scores, key=lambda each: -scores[each])
        if len(piece) <= _LONGEST_PIECE
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _piece(fields: Mapping[int, Any]) -> _Piece:
    (score,) = struct.unpack("<f", fields.get(2, bytes(4)))
    return _Piece(fields[1].decode(), score, fields.get(3, NORMAL))


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the number and the value of each field of a message: an integer, or else bytes."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        number, wire_type = divmod(key, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if wire_type == 2 else ({1: 8, 5: 4}.get(wire_type, len(message)), at)
        if at + size > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("an integer is too long")
