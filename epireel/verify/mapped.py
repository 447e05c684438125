"""Mapped episodes against their recording's reference reading.

A mapped episode keeps its source's own rows, and those are compared as an unmapped episode's are. Each picture is
compared with the source frame that its row names. The mapped rows are computed again, by the code that made them. What
no cut of the recording holds is listed.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import msgspec

from epireel.common.text import counted
from epireel.converters.formats.reference import PlainEpisode, python_values
from epireel.converters.mapping.episode import EpisodeMapper, catalog_row
from epireel.converters.mapping.parsing import parse_mapping
from epireel.converters.mapping.rules import Rule
from epireel.converters.mapping.source_rows import as_unmapped, whole_table
from epireel.converters.writing.draft import Draft
from epireel.converters.writing.revisions import unshifted_table
from epireel.readers.episode import Episode
from epireel.schema import columns, layout, spans
from epireel.schema.record import SOURCE_ROWS, Mapped, to_fields
from epireel.verify import values
from epireel.verify.pictures import Compared, compare_stream, ranges


def compare_mapped(episodes: Sequence[Episode], reference: PlainEpisode) -> Compared:
    """`episodes` are the cuts of one recording, in their order."""
    count, record = len(reference.common["timestamp_ns"]), episodes[0].record
    if count != record.source_frames:
        return Compared([f"{count} rows in the original, {record.source_frames} in the store"], [])
    expected = values.expected_columns(reference)
    if record.clock == "frame_rate" and any("recorded_fps" in step["rule"] for step in record.mapping_steps):
        del expected["timestamp_ns"]  # they follow from the rate that the user gave
        reference = replace(reference, described={k: v for k, v in reference.described.items() if k != "fps"})
    messages = cache(lambda name: list(reference.signals[name]))
    differences = values.compare_described(as_unmapped(to_fields(record)), reference)
    held: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for episode in episodes:
        mapped, title = _mapping_of(episode), f"in {episode.id}, " if len(episodes) > 1 else ""
        table = whole_table(mapped, episode.signal(SOURCE_ROWS), unshifted_table(episode.storage, episode.record))
        table = table.drop_columns([] if "timestamp_ns" in expected else ["timestamp_ns"])
        own = {name: column[slice(*mapped.rows)] for name, column in expected.items()}
        differences += values.compare_table(f"{title}the source's ", table, own)
        for name in episode.record.signals.keys() & reference.signals.keys():
            held[name].append(pair := mapped.messages.get(name, (0, len(messages(name)))))
            signal = episode.signal(name)
            differences += values.compare_rows(f"{title}the signal {name}: ", signal, messages(name)[slice(*pair)])
    differences += values.unmatched("the signal", _mapping_of(episodes[0]).source["signals"], reference.signals)
    not_kept = []
    if (lacking := ~spans.to_mask([episode.record.source_rows for episode in episodes], count)).any():
        not_kept.append(f"{counted(int(lacking.sum()), 'row')} in none of the mapping's cuts ({ranges(lacking)})")
    for name in reference.signals:
        if lacks := int((~spans.to_mask(held[name], len(messages(name)))).sum()):
            not_kept.append(f"{counted(lacks, 'message')} of the signal {name}, which the mapping leaves out")
    pictures = _compare_pictures(episodes, reference)
    return Compared(differences + pictures.differences, not_kept + pictures.not_kept)


def _compare_pictures(episodes: Sequence[Episode], reference: PlainEpisode) -> Compared:
    users = defaultdict[tuple[str, str], list[tuple[Episode, Sequence[int]]]](list)
    for episode in episodes:
        for name, original in _mapping_of(episode).streams.items():
            users[name, original].append((episode, episode.column(columns.source_index(name)).tolist()))
    lacking = reference.streams.keys() - {original for _, original in users}
    found = Compared([], [f"the stream {name}, which the mapping leaves out" for name in sorted(lacking)])
    for (name, original), shown in users.items():
        if original in reference.streams:  # otherwise its column of source frames has been reported
            result = compare_stream(shown, name, reference.streams[original].frames())
            found = Compared(found.differences + result.differences, found.not_kept + result.not_kept)
    return found


def compare_mapped_rows(episodes: Sequence[Episode], draft: Draft) -> Iterator[str]:
    """For episodes that were mapped straight from this recording."""
    record, whole_id = episodes[0].record, layout.uncut_id(episodes[0].id)
    mapping, rule = parse_mapping(record.options["mapping"]), msgspec.convert(record.mapping_steps[0]["rule"], Rule)
    rule = msgspec.structs.replace(rule, task=None, outcome=None)  # these may come from the flags of the run
    mapper = EpisodeMapper(mapping, rule, whole_id, draft, None, catalog_row(draft, whole_id, {}))
    stored = {episode.id: episode for episode in episodes}
    for made in mapper.episodes():
        if (episode := stored.pop(made.id, None)) is not None:
            table, expected = unshifted_table(episode.storage, episode.record), made.draft.table
            names = [name for name in expected.column_names if name not in values.MASK]
            own = {name: python_values(expected[name]) for name in names}
            yield from values.compare_table(f"in {made.id}, the mapped ", table, own)
            if set(made.draft.description.findings) - set(episode.record.as_converted().findings):
                yield f"in {made.id}, some mapped rows should be bad"
    yield from (f"the mapping gives no {name}" for name in stored)


def _mapping_of(episode: Episode) -> Mapped:
    assert episode.record.mapping
    return episode.record.mapping
