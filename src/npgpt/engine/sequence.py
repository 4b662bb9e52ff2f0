"""A request while it runs: what it feeds each step, and what it makes of the output."""

import time
from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np

from npgpt.backends.cache_layout import PAGE
from npgpt.backends.step import Need, Output, Span
from npgpt.engine.cache.coordinator import CacheCoordinator
from npgpt.engine.cache.kinds import PageTables
from npgpt.engine.request import Chunk, FinishReason
from npgpt.engine.sampling import Sampler, Scratch, token_logprob
from npgpt.engine.state import RequestState
from npgpt.kernels.calls import Choice
from npgpt.text.reply_parser import Parsed, ReplyParser, TextTokens
from npgpt.text.stops import IndentMatcher, StopMatcher


class RunningSequence:
    """A request while it holds pages. It can be thrown away, and made again from its `RequestState`.

    The sequence is the request's prefix rows, then `tokens`. The cache holds its first `filled` slots.
    """

    def __init__(self, state: RequestState, cache: CacheCoordinator, tables: PageTables, scratch: Scratch) -> None:
        """`tables` hold the cached pages that it starts from."""
        self.state, self.cache, self._scratch = state, cache, scratch
        self._recurrent = cache.recurrent
        self._request = request = state.request
        self.tokens = array("i", request.prompt)  # in a list, an id takes up to 40 bytes
        self.tables, self.filled = tables, tables.cached[0]
        self.long = state.is_long()  # when that changes, the sequence is made anew
        self.keys = state.keys
        self.trail: deque[np.ndarray] | None = None  # for a drafter: the hidden states that gave its last tokens

        tokenizer = request.tokenizer
        self._constraint = request.constraint() if request.constraint else None
        self.sampler = Sampler(
            request.sampling,
            state.seed,
            seen=(*request.prompt, *request.seen),
            scratch=scratch,
            vocab_size=tokenizer.vocab_size if tokenizer else None,
            constraint=self._constraint,
            stop_ids=request.stop_ids,
        )
        self._decoder = tokenizer.stream(continues=request.continues, skip=request.healed_bytes) if tokenizer else None
        self._stops = StopMatcher(request.stop)
        self._parser = ReplyParser(request.reply_format) if request.reply_format else None
        self._indent = IndentMatcher(request.min_indent) if request.min_indent else None
        self._text_tokens = TextTokens() if self._parser and request.logprobs is not None else None
        extras = self._parser or self._indent or request.stop or request.keep_hidden
        self._only_text = not extras and request.logprobs is None and request.soft_timeout is None
        for token in state.transcript.tokens[: state.generated]:  # it has run before
            self._chunk([token], *self._append(token))

    @property
    def length(self) -> int:
        """The slots that its prefix rows and its tokens take."""
        return self.state.prefix_rows + len(self.tokens)

    @property
    def unfilled(self) -> int:
        return self.state.prefix_rows + len(self.tokens) - self.filled

    @property
    def decoding(self) -> bool:
        """Whether only its last token is still to be run."""
        return self.state.prefix_rows + len(self.tokens) - self.filled == 1

    def span(self, rows: int, wanted: int) -> Span:
        """The next tokens to run: at most `rows`, with at most `wanted` outputs. Both are at least 1."""
        slot, request, rows = self.filled, self._request, min(rows, self.tables.room - self.filled)
        if self._recurrent and request.reuse:
            rows = min(rows, self.tables.next_snapshot(slot) - slot)
        if request.prefix is not None and slot < len(request.prefix):
            return self._span(request.prefix[slot : slot + rows], 0, wanted=0)
        start = slot - self.state.prefix_rows
        first = max(start, self.state.first_wanted)
        stop = min(len(self.tokens), start + rows, first + wanted)
        need = request.reader.need if request.reader else Need.LOGITS
        return self._span(self.tokens[start:stop], start, max(0, stop - first), need)

    def decoding_span(self) -> Span:
        if not self.state.transcript.progress.chunks:  # its last token is the prompt's, or it has none
            return self.span(1, 1)
        return self._span(self.tokens[-1:], len(self.tokens) - 1, 1)

    def _span(self, inputs: Sequence[int] | np.ndarray, position: int, wanted: int, need: Need = Need.LOGITS) -> Span:
        request, tables, slot = self._request, self.tables, self.filled
        state = self._recurrent.state(tables, slot, max(0, len(inputs) - self.unfilled)) if self._recurrent else None
        return Span(
            inputs, slot, position, tables.pages, wanted, need, self.long, state, request.adapter, request.steer
        )

    def forced_tokens(self) -> Sequence[int]:
        """The tokens that should come next, if its constraint leaves no choice of text."""
        try:
            return self._constraint.forced_tokens() if self._constraint else ()
        except BaseException as error:
            self.state.fail_alone(error)
            return ()

    def span_with_draft(self, draft: Sequence[int]) -> Span:
        """The last token of a decoding sequence, then guesses at the next ones. Its pages must cover them."""
        inputs = [self.tokens[-1], *draft]
        return self._span(inputs, len(self.tokens) - 1, wanted=len(inputs))

    def choice(self, span: Span, row: int) -> Choice | None:
        """How to draw the first token after `span`, if one is due and its logits need no adjusting."""
        drafted = len(span.inputs) - self.unfilled
        if drafted >= 0 and self._request.max_tokens and self.sampler.plain:
            return self.sampler.choice(row + span.wanted - 1 - drafted)
        return None

    def commit(self, span: Span, output: Output, row: int, drawn: int | None = None) -> None:
        """Go on from a step that ran `span`, whose outputs start at `row`. `drawn` is the outcome of its `choice`."""
        state, request = self.state, self._request
        if self._recurrent:
            self._recurrent.commit(self.tables, span)
        if len(span.inputs) == 1 and state.transcript.progress.chunks and self.decoding:  # the usual step
            self.filled += 1
            self._sample(output, row, drawn)
            if not self.filled % PAGE:
                self.publish(range(span.slot // PAGE, self.filled // PAGE))
            return
        known = min(len(span.inputs), self.unfilled)  # the inputs after these are a draft
        draft = span.inputs[known:]
        wanted = span.wanted - len(draft)
        self.filled += known
        state.drafted_tokens += len(draft)
        if wanted and state.unread < len(request.prompt):
            self._read_prompt(output, slice(row, row + wanted))
        if not request.max_tokens:
            state.end_if_only_read()
        elif self.filled == self.length:
            token = self._sample(output, row + wanted - 1, drawn)
            for next_row, guess in enumerate(draft, row + wanted):
                if token != guess or state.done:
                    break
                state.accepted_tokens += 1
                self.filled += 1  # the guess was right, so its cache entry and its output are too
                token = self._sample(output, next_row)
        state.prompt_read = max(state.prompt_read, self.filled - state.prefix_rows)
        self.publish(range(span.slot // PAGE, self.filled // PAGE))

    def time_out(self) -> None:
        """End the request with the text that has been held back."""
        if self._constraint:
            self._constraint.finish()
        self.state.transcript.add(*self._chunk([], self._decoder.flush() if self._decoder else "", "timeout"))

    def publish(self, places: range, draft: bool = False) -> None:
        """Offer for reuse the pages that a step has filled."""
        for place in places if self._request.reuse else ():
            self.cache.publish(self.tables, self.keys, place, draft)

    def offer(self, slots: int) -> None:
        """Let another go on from its first slots, though they may end inside a page."""
        if self._request.reuse:
            self.cache.offer(self.tables, self.keys, self.filled, slots)

    def extend(self, length: int, spare: int, alone: bool) -> bool:
        return self.cache.extend(self.tables, self.filled, length, spare, alone)

    def close(self) -> None:
        self.cache.close(self.tables)

    def _read_prompt(self, output: Output, rows: slice) -> None:
        state, request = self.state, self._request
        if request.reader:
            request.reader.read(state.unread, output, rows)
        if request.prompt_logprobs is not None and output.logits is not None:
            for index, row in zip(range(state.unread + 1, len(request.prompt)), output.logits[rows], strict=False):
                entry = token_logprob(row, request.prompt[index], request.prompt_logprobs, self._scratch.row)
                state.transcript.prompt_logprobs.put(index, entry)
        state.unread = self.filled - state.prefix_rows

    def _sample(self, output: Output, row: int, drawn: int | None = None) -> int:
        """Choose the next token from a row of logits, and give it to the request as a chunk."""
        assert output.logits is not None
        request = self._request
        token = self.sampler.choose(output.logits[row]) if drawn is None or drawn < 0 else drawn
        piece, reason = self._append(token)
        if self.trail is not None:
            self.trail.append(output.hidden[row].copy())
        if self._only_text:
            self.state.transcript.add_text(piece, [token], reason, [])
            return token
        chunk, text_tokens = self._chunk([token], piece, reason)
        if request.logprobs is not None:
            chunk.logprobs = [token_logprob(output.logits[row], token, request.logprobs, self._scratch.row)]
        if request.keep_hidden:
            chunk.hidden = output.hidden[row].copy()
        self.state.transcript.add(chunk, text_tokens)
        return token

    def _chunk(self, tokens: list[int], piece: str, reason: FinishReason | None) -> tuple[Chunk, Sequence[int]]:
        """Split what a token releases into the parts of a reply. Also says which tokens its text shows."""
        if self._parser is None:
            parsed = Parsed(piece)
        else:
            parsed = (self._parser.finish if reason else self._parser.push)(piece, self.tokens)
        text, early = self._apply_stops(parsed.text, last=bool(reason or parsed.call_deltas))
        chunk = Chunk(text, tokens, early or reason, reasoning=parsed.reasoning)
        if not early:  # calls come after the text
            chunk.call_deltas, chunk.tool_calls = parsed.call_deltas, parsed.tool_calls
            if parsed.cut_call and self._request.cut_call_as_text:
                chunk.text += parsed.cut_call
            if parsed.tool_calls and reason == "stop":
                chunk.finish_reason = "tool_calls"
        return chunk, self._text_tokens.push(piece, parsed.spans, text) if self._text_tokens else ()

    def _append(self, token: int) -> tuple[str, FinishReason | None]:
        """Add a token. Returns the piece of the reply that it releases, and why it is the last, if it is."""
        request, decoder = self._request, self._decoder
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in request.stop_ids and not (decoder and decoder.skips(token)):  # a healed prompt's own is no stop
            piece, reason = "", "stop"
        else:
            self.sampler.accept(token)
            piece = decoder.push(token) if decoder else ""
            if self._constraint and self._constraint.done:
                reason = "stop"
            elif len(self.tokens) - len(request.prompt) == request.max_tokens:
                reason = "length"
        if reason and self._constraint:
            self._constraint.finish()
        if reason and decoder:
            piece += decoder.flush()
        return piece, reason

    def _apply_stops(self, text: str, last: bool) -> tuple[str, FinishReason | None]:
        """Return what may be shown of a piece of text, and why the reply ends there, if it does."""
        request, stops = self._request, self._stops
        if len(self.tokens) - len(request.prompt) <= request.sampling.min_tokens:
            return text, None
        limited = self._past_soft_timeout() and "\n" in text
        if self._indent:
            text = self._indent.push(text)
            limited |= self._indent.stopped
        text = stops.push(text)
        if stops.stopped:
            return text, "stop"
        return text + stops.flush() if last or limited else text, "length" if limited else None

    def _past_soft_timeout(self) -> bool:
        state, seconds = self.state, self._request.soft_timeout
        if seconds is None or len(self.tokens) <= state.length:  # a token that it has run before came in time
            return False
        state.first_token_time = state.first_token_time or time.monotonic()
        return time.monotonic() - state.first_token_time > seconds
