"""The allocator of the paged KV cache."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence


class PagePool:
    """Reference counts for the pages of the KV cache, whose contents are on the stages.

    Running sequences *use* pages, and prefix cache segments *keep* them. A page is *idle* when it
    is kept and not used, and *free* when it is neither.
    """

    def __init__(self, size: int) -> None:
        self.idle = 0  # the number of pages that the prefix cache can give up
        self.reset(size)

    def reset(self, size: int) -> None:
        """Start with `size` free pages. None may be used or kept."""
        self.size = size
        self._free = list(reversed(range(size)))
        self._users = [0] * size
        self._keepers = [0] * size

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """The number of pages that are free or idle."""
        return self.free + self.idle

    def is_used(self, page: int) -> bool:
        return self._users[page] > 0

    def leading_used(self, pages: Sequence[int]) -> int:
        """Count the used pages among consecutive pages of one sequence.

        Whoever uses one of them uses those before it too, so the used pages come first.
        """
        if not pages or not self._users[pages[0]]:
            return 0
        return bisect_left(pages, True, key=lambda page: not self._users[page])

    def take(self, count: int) -> tuple[int, ...]:
        """Hand out free pages to write. `PrefixCache.allocate` frees idle ones and calls this."""
        pages = tuple(self._free.pop() for _ in range(count))
        for page in pages:
            self._users[page] = 1
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Let one more sequence read pages that the prefix cache keeps."""
        for page in pages:
            if not self._users[page]:
                self.idle -= 1
            self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        """End one sequence's use of `pages`."""
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            if self._keepers[page]:
                self.idle += 1
            else:
                self._free.append(page)

    def keep(self, pages: Iterable[int]) -> None:
        """Let a cache segment keep used pages that are full, and that nothing will write again."""
        for page in pages:
            self._keepers[page] += 1

    def give_up(self, pages: Iterable[int]) -> None:
        """End one cache segment's hold on `pages`."""
        for page in pages:
            self._keepers[page] -= 1
            if not (self._keepers[page] or self._users[page]):
                self.idle -= 1
                self._free.append(page)
