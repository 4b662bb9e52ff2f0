"""Shortens a conversation that is too long: by its oldest turns, and never by its system messages or its tools."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from npgpt.text.chat import SYSTEM_ROLES, Conversation
from npgpt.text.tools import Message


def shortened(conversation: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
    """Drop as few turns as will do. A turn is a user's message, with the replies, calls and results that follow it.

    If the last turn is too long by itself, its longest text loses its start. The result may still not fit.
    """
    messages = conversation.messages

    def keeps_fitting(kept: list[Message]) -> bool:
        return fits(replace(conversation, messages=kept))

    def from_turn(start: int) -> list[Message]:
        return [each for index, each in enumerate(messages) if index >= start or each["role"] in SYSTEM_ROLES]

    starts = [index for index, message in enumerate(messages) if message["role"] == "user"] or [0]
    first = bisect_left(starts, True, key=lambda start: keeps_fitting(from_turn(start)))
    kept = from_turn(starts[min(first, len(starts) - 1)])
    texts = {index: each["content"] for index, each in enumerate(kept) if each["role"] not in SYSTEM_ROLES}
    if first == len(starts) and texts:
        longest = max(texts, key=lambda index: len(texts[index]))
        text = texts[longest]

        def without(characters: int) -> list[Message]:
            return [*kept[:longest], kept[longest] | {"content": text[characters:]}, *kept[longest + 1 :]]

        cut = bisect_left(range(len(text)), True, key=lambda characters: keeps_fitting(without(characters)))
        if cut < len(text):
            kept = without(cut)
    return replace(conversation, messages=kept)
