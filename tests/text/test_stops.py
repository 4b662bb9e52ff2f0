from hypothesis import given, settings
from hypothesis import strategies as st

from npgpt.text.stops import StopMatcher


def cut(text, stops):
    """Reads a character at a time, until what it has read ends with a stop."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.text("ab日", max_size=4), max_size=8), st.lists(st.text("ab日", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    matcher = StopMatcher(stops)
    shown = "".join(matcher.push(piece) for piece in pieces if not matcher.stopped) + matcher.flush()
    assert (shown, matcher.stopped) == cut("".join(pieces), stops)


def test_only_a_possible_stop_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.push(piece) for piece in ("an E", "N", "ding E", "NDs")] == ["an ", "", "ENding ", ""]
