"""lerobot-doctor on the same datasets. It names no rows, so it is credited with any complaint that is new."""

import contextlib
import importlib.util
import io
import json
import re
from pathlib import Path

IS_INSTALLED = importlib.util.find_spec("lerobot_doctor") is not None


def complaints(dataset: Path) -> set[str]:
    """Without their figures, but for the numbers of elements."""
    from lerobot_doctor.cli import main

    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.suppress(SystemExit):
        main(["check", str(dataset), "--json"])
    messages = [each for check in json.loads(printed.getvalue())["checks"] for each in check["messages"]]
    texts = (each["message"] for each in messages if each["severity"].upper() != "PASS")
    return {re.sub(r"(?<![\[\d])-?\d[\d.]*", "#", text) for text in texts}
