"""Names and text that come from recordings, made safe for paths, JSON and terminals."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Iterable

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SPACES = "\xa0\u1680\u2000-\u200a\u202f\u205f\u3000"
# Joiners shape Arabic and Indic words and emoji, so they are kept after such characters. Controls get escaped instead.
_INVISIBLE = re.compile(
    "[\xad\u034f\u061c\u180e\u200b\u200e\u200f\u2060-\u2064\ufeff]"
    "|(?<![\u0600-\u109f\u2190-\u2bff\ufe0f\U0001f000-\U0001faff])[\u200c\u200d]"
)


class Lines(str):
    """Printable text whose line breaks are intended. In any other text they are escaped: a name could fake a line."""

    def __str__(self) -> str:
        return self


def as_lines(lines: Iterable[str]) -> Lines:
    return Lines("\n".join(map(printable, lines)))


def as_repr(lines: Iterable[str]) -> str:
    """A plain str, since tools that send a repr to another process, such as pytest-xdist, fail on a subclass."""
    return str.__str__(as_lines(lines))


def printable(text: str, keep_lines: bool = False) -> str:
    """Escape the characters that a terminal would interpret."""
    if isinstance(text, Lines):
        return text

    def escape(match: re.Match[str]) -> str:
        return "\n" if keep_lines and match[0] == "\n" else match[0].encode("unicode_escape").decode()

    return (Lines if keep_lines else str)(_CONTROLS.sub(escape, text))


def valid_text(text: str) -> str:
    """Escape the lone surrogates of undecodable file names, which UTF-8 cannot hold."""
    return text.encode("utf-8", "backslashreplace").decode()


def normal_name(text: str) -> str:
    return unicodedata.normalize("NFC", valid_text(text))


def plain_text(text: str) -> str:
    """One spelling for texts that look alike: NFC, with ordinary spaces and without invisible characters."""
    if text.isascii():
        return text
    text = _INVISIBLE.sub("", valid_text(text))

    def space(run: re.Match[str]) -> str:
        return run[0] if run[0].isascii() else "" if run.start() == 0 or run.end() == len(text) else " "

    return unicodedata.normalize("NFC", re.sub(f"[ {_SPACES}]+", space, text))


def slug(text: str, most: int = 60) -> str:
    """A file name of letters, digits and `_` only. It keeps the end, which tells episodes apart.

    slug("/left/joint_state") == "left_joint_state"
    """
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9]+", "_", plain)[-most:].strip("_") or "unnamed"


def glob_matcher(globs: Iterable[str]) -> Callable[[str], bool]:
    """A case-sensitive test for any of the globs. A glob also matches itself, since names may contain brackets."""
    exact = set(globs)
    pattern = re.compile("|".join(map(fnmatch.translate, exact)) or "(?!)")
    return lambda text: text in exact or pattern.match(text) is not None


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_list(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
