"""What file managers and the Hub's client leave among recordings. A file counts by its place and its content."""

import os
import re

from epireel.converters.formats.paths import SourcePath
from epireel.schema import jsontext, limits
from epireel.schema.errors import EpireelError

_SMALL = 1 << 16
_LOCAL = r".*/(\.cache/huggingface|\.huggingface)"
"""The client's notes in a folder that `hf download --local-dir` has filled, or `hf upload-large-folder` has sent."""
_CACHED = r".*/(datasets|models|spaces)--[^/]+"
_HASH = r"[0-9a-f]{40}"
_LFS_RULE = r"\S+ filter=lfs diff=lfs merge=lfs -text|# (Audio|Image|Video) files - (un)?compressed"
_VIEW_SETTING = (
    r"\[(\.ShellClassInfo|ViewState)\]|(LocalizedResourceName|InfoTip)=@.*"
    r"|(Icon(Resource|File|Index)|ConfirmFileOp|NoSharing|CLSID2?|Mode|Vid|FolderType|Logo)=.*"
)

# From a path to the first bytes.
_BINARY = {
    r".*/\.DS_Store": b"\0\0\0\1Bud1",
    r"(?i).*/(eh)?thumbs(_vista)?\.db": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
}
# From a path to the whole text. A folder's comment in desktop.ini is a person's, and so is no part of these.
_TEXTS = {
    r"(?i).*/desktop\.ini": rf"(({_VIEW_SETTING})?\n)*",
    r"(?i).*/thumbs\.db(.encryptable)?": r"\n",
    r".*/\.gitattributes": rf"(({_LFS_RULE})?\n)*",
    r".*/CACHEDIR\.TAG": r"Signature: 8a477f597d28d172789f06886806bc55\n(#.*(cache director|cachedir).*\n)*",
    rf"{_LOCAL}/\.gitignore": r"\*\n",
    rf"({_LOCAL}|.*/\.locks{_CACHED[2:]})/.*\.lock": r"\n",
    rf"{_LOCAL}/download/.*\.metadata": r"[0-9a-f]+\n\S+\n[\d.]+\n",
    rf"{_LOCAL}/upload/.*\.metadata": r"[\d.]+\n\d+\n[01]?\n[0-9a-f]*\n(lfs|regular)?\n([0-9a-f]*\n)?[01]\n[01]\n",
    rf"{_CACHED}/refs/.*": rf"{_HASH}\n",
    rf"{_CACHED}/\.no_exist/{_HASH}/.*": r"\n",
}
_TREE = rf"({_LOCAL}|{_CACHED})/trees/{_HASH}\.json"
_FOLDERS = (
    rf"{_LOCAL}(/(download|upload)(/.*)?|/trees)?|{_CACHED}/(refs(/.*)?|trees|\.no_exist(/.*)?)"
    rf"|.*/\.locks({_CACHED[2:]})?"
)
_APPLE_DOUBLE, _APPLE_DOUBLE_BYTES = b"\0\x05\x16\x07", 4096


def is_litter(file: SourcePath) -> bool:
    if not file.bucket and (os.path.islink(file.key) or not os.path.isfile(file.key)):
        return False
    path = f"/{file.key}"
    try:
        if file.name.startswith("._"):  # one that has outgrown its one block holds a resource fork
            head = _head(file, _APPLE_DOUBLE_BYTES + 1)
            return head.startswith(_APPLE_DOUBLE) and len(head) <= _APPLE_DOUBLE_BYTES
        if re.fullmatch(_TREE, path):
            return _is_tree(_head(file, limits.JSON_BYTES))
        if any(_head(file, len(start)) == start for name, start in _BINARY.items() if re.fullmatch(name, path)):
            return True
        return any(_has_text(file, text) for name, text in _TEXTS.items() if re.fullmatch(name, path))
    except (OSError, EpireelError, ValueError):
        return False


def is_clients_folder(folder: SourcePath) -> bool:
    """One that the Hub's client makes for its notes, and may leave empty."""
    return re.fullmatch(_FOLDERS, f"/{folder.key}") is not None


def is_unfinished_download(file: SourcePath) -> bool:
    return re.fullmatch(rf"({_LOCAL}/download|{_CACHED}/blobs)/.*\.incomplete", f"/{file.key}") is not None


def _head(file: SourcePath, count: int) -> bytes:
    with file.open() as opened:
        return bytes(opened.read(min(count, file.status().size)))


def _has_text(file: SourcePath, pattern: str) -> bool:
    data = _head(file, _SMALL)
    text = data.decode("utf-16" if data.startswith(b"\xff\xfe") else "utf-8-sig", "replace")
    return len(data) < _SMALL and re.fullmatch(pattern, "\n".join(text.splitlines()) + "\n") is not None


def _is_tree(data: bytes) -> bool:
    """A repository's list of files."""
    content = jsontext.loads(data)
    return isinstance(content, dict) and content.keys() == {"format_version", "files"}
