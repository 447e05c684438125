"""A folder that gets its content whole, or not at all."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from epireel.schema.errors import EpireelError, UsageError


def leaves_folder(path: str) -> bool:
    """Whether a name from a store is no plain relative path."""
    return bool(re.search(r"(^|/)\.{0,2}(/|$)|[\\\0]", path))


def require_free(out: Path) -> None:
    if re.match(r"(s3|gs|https?):/", str(out)):
        raise UsageError(f"{out} is not a folder on this machine. Export to one, and upload that.")
    if os.path.lexists(out) and not out.is_dir():
        raise UsageError(f"{out} is not a folder. Give a new or empty one.")
    if out.is_dir() and (names := sorted(os.listdir(out))):
        raise UsageError(f"{out} is not empty: it holds {', '.join(names[:3])}. Give a new or empty folder.")


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A folder that exists may be a mount point or someone's working folder, so it is filled and not replaced."""
    existed = out.is_dir()
    stage = (out if existed else out.parent) / f".epireel-export-{secrets.token_hex(4)}"
    try:
        stage.mkdir(parents=True)
        yield stage
        if existed:
            for name in sorted(os.listdir(stage), key=lambda name: name == "meta"):  # without it, there is no dataset
                (stage / name).rename(out / name)
        else:
            stage.rename(out)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise EpireelError(f"Cannot write {out}: {cause}. Make room, or give another folder.") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
