"""How far the launched steps take a sequence, which is further than its tokens show."""

from collections import deque

from finback.core.batch import Span


class SequenceProgress:
    """A sequence's launched spans, and whether it is in its prompt or decoding.

    Only four transitions change it: `admit`, `launch`, `read` and `lose`. After each admission a
    sequence is in its prompt, which is all the tokens that it has. It decodes once the span that
    sampled from that prompt has been read.
    """

    def __init__(self) -> None:
        self.decoding = False
        self.resumed = 0  # the positions that the cache covered at its admission
        self.prefilled = 0  # the positions of the prompt that the cache or a launched span covers
        self.unread: deque[Span] = deque()  # launched and not read, oldest first

    @property
    def in_prompt_step(self) -> bool:
        """Whether the sequence is in an unread prompt step, which decode steps may overtake."""
        return bool(self.unread) and not self.decoding

    @property
    def verifying(self) -> bool:
        """Whether an unread span has drafts, so that the sequence's length is not known."""
        return any(span.drafts for span in self.unread)

    @property
    def proposing(self) -> bool:
        """Whether the newest unread span runs the model drafter."""
        return bool(self.unread) and self.unread[-1].propose

    @property
    def unread_tokens(self) -> int:
        """The number of tokens that the unread spans yield if all their drafts are accepted."""
        return sum(span.num_samples for span in self.unread)

    def admit(self, cached: int) -> None:
        """Begin the prompt, of which the prefix cache has the first `cached` positions."""
        assert not self.unread
        self.decoding, self.resumed, self.prefilled = False, cached, cached

    def launch(self, span: Span) -> None:
        self.unread.append(span)
        if not self.decoding:
            self.prefilled = span.end

    def read(self) -> None:
        """Retire the oldest unread span."""
        if self.unread.popleft().sampling:
            self.decoding = True

    def lose(self) -> None:
        """Forget the unread spans, whose results will never come."""
        self.unread.clear()
