"""Where jobs run. An executor turns a list of jobs into results, in any order."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Protocol

from epireel.schema.storage import Storage


class Work(Protocol):
    """A job on one episode. It and its result must pickle."""

    @property
    def id(self) -> str: ...

    @property
    def storage(self) -> Storage: ...

    def execute(self) -> Any: ...

    def failed(self, cause: str) -> Any:
        """The result for a job that its worker could not finish."""

    def probe(self) -> Callable[[], bool]:
        """A call that is true only on a machine that sees this very store."""


Executor = Callable[[Sequence[Work]], Generator[Any, None, None]]
