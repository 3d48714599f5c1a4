"""Who holds each page of the pool: running sequences, the prefix cache, both or nobody."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence


class PagePool:
    """A page is free once no sequence uses it and no cache entry keeps it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.idle = 0  # kept and not used, so the cache can give them up
        self._free = list(reversed(range(size)))
        self._users = [0] * size
        self._keepers = [0] * size

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        return self.free + self.idle

    def is_used(self, page: int) -> bool:
        return self._users[page] > 0

    def leading_used(self, pages: Sequence[int]) -> int:
        """Of a sequence's consecutive pages. Whoever uses one of them uses those before it too."""
        if not pages or not self._users[pages[0]]:
            return 0
        return bisect_left(pages, True, key=lambda page: not self._users[page])

    def take(self, count: int) -> tuple[int, ...]:
        """Free pages, for a sequence to write."""
        pages = tuple(self._free.pop() for _ in range(count))
        for page in pages:
            self._users[page] = 1
        return pages

    def share(self, pages: Iterable[int]) -> None:
        """Kept pages, for one more sequence to read."""
        for page in pages:
            if not self._users[page]:
                self.idle -= 1
            self._users[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._users[page] -= 1
            if self._users[page]:
                continue
            if self._keepers[page]:
                self.idle += 1
            else:
                self._free.append(page)

    def keep(self, pages: Iterable[int]) -> None:
        """Used pages that are full, and that nothing will write again."""
        for page in pages:
            self._keepers[page] += 1

    def give_up(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._keepers[page] -= 1
            if not (self._keepers[page] or self._users[page]):
                self.idle -= 1
                self._free.append(page)
