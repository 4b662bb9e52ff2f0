import sys

from npgpt.engine.request import Chunk, Request
from npgpt.engine.transcript import Transcript
from npgpt.text.reply_parser import CallDelta, ReplyFormat


def transcribed(*chunks):
    transcript = Transcript(Request([1], len(chunks), reply_format=ReplyFormat()))
    for chunk in chunks:
        transcript.add(chunk)
    return transcript


def test_a_tokens_text_is_kept_once():
    first, second = (transcribed(Chunk("".join([" riv", "er"]), [7])) for _ in range(2))
    assert first.chunk(0).text is second.chunk(0).text


def test_long_pieces_and_call_ids_go_with_their_request():
    pieces = [letter * 100 for letter in "tra"] + [f"call{100}".upper()]
    held = list(map(sys.getrefcount, pieces))
    transcribed(
        Chunk(pieces[0], [1], reasoning=pieces[1]),
        Chunk("", [2], call_deltas=(CallDelta(0, "", pieces[3], "add"),)),
        Chunk("", [3], call_deltas=(CallDelta(0, pieces[2]),)),
    )
    assert list(map(sys.getrefcount, pieces)) == held
