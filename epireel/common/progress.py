"""Progress and notices on stderr: a bar in a terminal or a notebook, plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from epireel.common.text import printable


class Progress:
    def __init__(self, shown: bool = True, counts: bool = True) -> None:
        """Without `counts`, only notices are shown."""
        self._shown, self._counts = shown, shown and counts
        self._bar: Any = None
        self._done = self._total = 0

    def say(self, message: str) -> None:
        if not self._shown:
            return
        if self._bar is not None:
            self._bar.write(printable(message), file=sys.stderr)
        else:
            print(printable(message), file=sys.stderr, flush=True)

    @contextmanager
    def counting(self, title: str, total: int, unit: str) -> Iterator[None]:
        self._done, self._total = 0, total
        if self._counts and total and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm import tqdm

            self._bar = tqdm(total=total, desc=title, unit=unit, dynamic_ncols=True)
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
            self._bar = None

    def advance(self, line: str | None = None, count: int = 1) -> None:
        """`line` is printed if there is no bar."""
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif line and self._counts:
            self.say(f"[{self._done}/{self._total}] {printable(line)}")
