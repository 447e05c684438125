"""What a store had before, so that an old sheet does not take back later work."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from epireel.common.text import plain_text
from epireel.converters.writing import edit_log
from epireel.converters.writing.content import Content
from epireel.edits.columns import typed
from epireel.readers.episode import Episode
from epireel.schema.catalog import as_text
from epireel.schema.record import Edit, Labels, Record, Value

_REVISION, _CONTENT, _ORIGIN = ".r", ".m", ".o"


def digest(name: str, value: Value) -> str:
    """Sheets of 1.1.0 hold these, so it must not change."""
    value = typed(value) if isinstance(value, str) else value
    text = " ".join(as_text(value).split()) if isinstance(value, str | bool) else f"{value:.15g}"
    return _crc(f"{name}={text}")


def _crc(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


@dataclass(frozen=True)
class Exported:
    """A row's cell `as_exported`: digests of each value, of the record and of the recording. It may be empty."""

    text: str

    @classmethod
    def of(cls, values: dict[str, Value | None], revision: str, origin: str, content: str | None) -> "Exported":
        """`origin` is a fingerprint of the episode's lineage, and `content` its content digest."""
        digests = [digest(name, value) for name, value in values.items() if value is not None]
        recording = _ORIGIN + _crc(origin) + (_CONTENT + _crc(content) if content else "")
        return cls("x" + ".".join(digests) + _REVISION + _crc(revision) + recording)

    def has_content(self, content: str | None) -> bool:
        return content is not None and _CONTENT + _crc(content) in self.text

    def may_be_of(self, episode: Episode) -> bool:
        """The lineage outlives a new profile, a repair and a copy. Sheets of 1.1.0 do not name their recordings."""
        record = episode.record
        if _ORIGIN not in self.text or any(_ORIGIN + _crc(each) in self.text for each in record.lineage):
            return True
        return self.has_content(
            record.content_digest or Content(episode.store.storage, record).marks()["content_digest"]
        )

    @property
    def has_revision(self) -> bool:
        """Then no other export of another state has this text, and each import of it was noted."""
        return _REVISION in self.text

    def had(self, name: str, value: Value | None) -> bool:
        return value is not None and digest(name, value) in self.text

    def receipt(self, name: str, value: Value) -> str:
        """What the log notes of a cell of this row that was imported."""
        return _crc(f"{self.text} {name}={as_text(value)}")


class History:
    """Of one episode. What was undone was never imported, so that a sheet can be corrected and imported again."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.labels = edit_log.logged(record)
        self.standing = edit_log.standing(self.labels)

    @cached_property
    def receipts(self) -> set[str]:
        return receipts_in(self.labels)

    @cached_property
    def undone_receipts(self) -> set[str]:
        return _receipts(self.labels.edits) - self.receipts

    def values(self, name: str, undone_too: bool) -> Iterator[Value]:
        """All that a label or a field has had."""
        if name == "excluded":
            yield False
        elif name in edit_log.LABELLED and (own := getattr(self.record, name)) is not None:
            yield own
        log = self.labels.edits if undone_too else self.standing
        yield from (edit.value for edit in log if _sets(edit, name) and edit.value is not None)

    def changed_at(self, name: str) -> int:
        return max((edit.at for edit in self.standing if _sets(edit, name)), default=0)

    def made_at(self, kind: str, rows: tuple[int, int], text: str) -> list[int]:
        """The times at which this very mark or span was made."""
        same = (edit for edit in self.standing if (edit.kind, edit.rows) == (kind, rows))
        return [edit.at for edit in same if plain_text(str(edit.name or edit.value)) == text]


def _sets(edit: Edit, name: str) -> bool:
    return edit.name == name if edit.kind == "field" else edit.kind == name and name in (*edit_log.LABELLED, "excluded")


def receipts_in(labels: Labels) -> set[str]:
    return _receipts(edit_log.standing(labels))


def _receipts(log: list[Edit]) -> set[str]:
    return {each for edit in log if edit.kind == "imported" for each in str(edit.value).split()}
