"""Who is calling. Trainers tell a dataset nothing of themselves, so it has to look up the stack."""

import inspect
import traceback
from typing import Any


def caller(package: str, *functions: str) -> dict[str, Any]:
    """The variables of the innermost call of one of these, or of any function, in a package. Empty if there is none.

    A forked worker has the stack that started it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_named = not functions or frame.f_code.co_qualname in functions
        if is_named and frame.f_globals.get("__name__", "").partition(".")[0].endswith(package):
            return dict(frame.f_locals)
    return {}
