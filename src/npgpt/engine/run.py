"""A job while it holds pages: what it feeds a step, and what it makes of the output."""

from npgpt.backends.step import PAGE, Output, Span
from npgpt.engine.job import Job
from npgpt.engine.logprobs import describe
from npgpt.engine.pages import PagePool
from npgpt.engine.results import Chunk, FinishReason
from npgpt.engine.sampling import Sampler, Scratch
from npgpt.text.stops import StopMatcher


class Run:
    """The sequence is the request's prefix rows, then `tokens`. The cache holds its first `filled` slots."""

    def __init__(self, job: Job, pool: PagePool, pages: list[int], filled: int, scratch: Scratch) -> None:
        request = job.request
        self.job, self._request, self._pool, self._scratch = job, request, pool, scratch
        self.tokens = list(request.prompt)
        self.pages, self.filled = pages, filled
        self._offset = job.prefix_rows

        tokenizer = request.tokenizer
        self._constraint = request.constraint() if request.constraint else None
        seen, choices = (*request.prompt, *request.seen), tokenizer.vocab_size if tokenizer else None
        self._sampler = Sampler(request.sampling, job.seed, seen, scratch, choices, self._constraint)
        self._decoder = tokenizer.stream(continues=request.continues) if tokenizer else None
        self._stops = StopMatcher(request.stop)
        for chunk in job.chunks:  # it has run before
            self._append(chunk.tokens[0])

    @property
    def pending(self) -> int:
        """Slots still to fill before the next token can be sampled."""
        return self._offset + len(self.tokens) - self.filled

    @property
    def needs_page(self) -> bool:
        return self.filled == len(self.pages) * PAGE

    def span(self, rows: int, wanted: int) -> Span:
        """The next tokens: at most `rows`, with at most `wanted` outputs. Both are at least 1."""
        slot, prefix = self.filled, self._request.prefix
        if prefix is not None and slot < self._offset:
            return Span(prefix[slot : slot + rows], slot, 0, self.pages, 0)
        start = slot - self._offset
        first = max(start, self.job.first_wanted)
        stop = min(len(self.tokens), start + rows, first + wanted)
        return Span(self.tokens[start:stop], slot, start, self.pages, max(0, stop - first))

    def absorb(self, span: Span, output: Output, row: int) -> None:
        """Go on from a step that ran `span`, whose outputs start at `row`."""
        self.filled += len(span.inputs)
        if self._request.reuse:
            for index in range(span.slot // PAGE, self.filled // PAGE):
                self._pool.publish(self.pages[index], self.job.page_key(index))
        if not span.wanted:
            return
        if self.job.unread < len(self._request.prompt):
            self._read_prompt(output, slice(row, row + span.wanted))
        if not self._request.max_tokens:
            self.job.end_if_only_read()
        elif not self.pending:
            self._sample(output, row + span.wanted - 1)

    def _read_prompt(self, output: Output, rows: slice) -> None:
        job, request = self.job, self._request
        assert output.logits is not None
        logits = output.logits[rows]
        if request.reader:
            layers = None if output.layers is None else output.layers[:, rows]
            request.reader.take(job.unread, Output(output.hidden[rows], logits, layers))
        if job.prompt_logprobs is not None:
            for index, row in zip(range(job.unread + 1, len(request.prompt)), logits, strict=False):
                entry = describe(row, request.prompt[index], request.prompt_logprobs or 0, self._scratch.row)
                job.prompt_logprobs[index] = entry
        job.unread = self.filled - self._offset

    def _sample(self, output: Output, row: int) -> None:
        assert output.logits is not None
        request, logits = self._request, output.logits[row]
        token = self._sampler.choose(logits)
        text, reason = self._append(token)
        chunk = Chunk(text, [token], reason)
        if request.logprobs is not None:
            chunk.logprobs = [describe(logits, token, request.logprobs, self._scratch.row)]
        if request.keep_hidden:
            chunk.hidden = output.hidden[row].copy()
        self.job.add(chunk)

    def _append(self, token: int) -> tuple[str, FinishReason | None]:
        """The stop rules: the text that this token releases, and why it is the last, if it is."""
        request, decoder, stops = self._request, self._decoder, self._stops
        self.tokens.append(token)
        reason: FinishReason | None = None
        if token in request.stop_ids:
            piece, reason = "", "stop"
        else:
            self._sampler.accept(token)
            piece = decoder.push(token) if decoder else ""
            if self._constraint and self._constraint.done:
                reason = "stop"
            elif len(self.tokens) - len(request.prompt) == request.max_tokens:
                reason = "length"
        text = stops.push(piece + decoder.flush() if reason and decoder else piece)
        if stops.stopped:
            return text, "stop"
        return (text + stops.flush() if reason else text), reason
