"""What the writer is given: a source's description of one episode, and the options of the conversion."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from numpy.typing import ArrayLike

from epireel.converters.formats.pictures import Pictures
from epireel.schema import limits
from epireel.schema.errors import UsageError
from epireel.schema.record import Mapped, Request, Span, Vector

PROFILES = ("exact", "seek", "raw")


@dataclass(frozen=True)
class StreamSpec:
    """One camera, tactile sensor or depth camera of an episode.

        StreamSpec(VideoFile(paths["wrist.mp4"], "wrist.mp4"), rows=nearest(wrist_times_ns, row_times_ns))

    Args:
        pictures: a VideoFile, ImageFrames or PixelFrames.
        rows: for each row, the number of the frame that it shows. By default there is one frame a row.
        kind: "rgb", "tactile", "depth", or "grey16" for 16-bit values that are not distances, such as labels. By
            default "depth" for 16-bit pixels, and otherwise "rgb".
        clock: the signal whose `timestamp_ns` gives each frame's own time, if there is one.
    """

    pictures: Pictures
    rows: ArrayLike | None = None
    kind: str | None = None
    clock: str | None = None


@dataclass(frozen=True, kw_only=True)
class EpisodeSpec:
    """One episode, in which row i of everything is the same moment. It needs rows, and `fps` or `timestamps_ns`.

        EpisodeSpec(fps=50, streams={"top": StreamSpec(video)}, state=qpos, action=targets, task="open the jar")

    If its parts do not fit together, as when their lengths differ, the episode fails with a SourceError.

    Args:
        fps: rows a second. By default it is measured from `timestamps_ns`.
        declared_fps: the rate that the recording claims, for `epireel check` to compare. By default, `fps`.
        timestamps_ns: each row's time, as integers. By default they follow from `fps`, from 0.
        trusts_times: the format fixes the unit of its times, so the checks for a wrong unit are left out. They could
            mistake a burst of messages for one.
        streams: by name, of ASCII letters, digits, `_`, `.` and `-`.
        state: (T, N) numbers, stored as float32.
        state_valid: (T, N) flags. By default the finite values are valid, and a row with another is bad.
        state_vector: what the values mean. By default they are numbered, in a space of this source, width and
            embodiment.
        action: (T, M) numbers, stored as float32. A row of NaN has no action.
        action_valid: (T,) flags. By default, the finite rows.
        action_vector: as for the state.
        absent: for "state" or "action", the numbers of the elements that this robot lacks. They must be 0. Windows then
            have a mask for that vector, and statistics leave them out.
        columns: further values for each row, as NumPy or Arrow arrays. A name that is taken gets `raw_` in front.
        precise_columns: columns to read as float64, such as times. Others are stored exactly, and read as float32.
        column_spaces: for a column, the space in which its values have their meaning.
        signals: data with a rate of its own: by name, an Arrow table or a mapping of arrays, with `timestamp_ns`.
            A field of lists may name its elements for a mapping, as a JSON list under `element_names` in its metadata.
        findings: bad rows, with their reasons.
        segments: the (start, stop) pairs that a window must stay inside. By default, the runs of good rows.
        held_out: the source's own split, with the reasons "test" and "guard".
        task, outcome, embodiment, is_robot, sim, date: for the catalog. A date is YYYY-MM-DD.
        task_spans: where the task changes within the episode, a Span for each run of rows, with the task as its reason.
        recording: equal for cuts of one recording, which a split keeps together. By default, the id.
        alignment: "index" or "time": how frames were paired with rows.
        clock: "recorded", "frame_rate" or "estimated". By default one of the first two, as `timestamps_ns` is given.
        request: what replay sends. By default, the state and every stream except depth, under their own names.
        plots: panels to draw beside state and action: a title, and its columns of one number a row.
        derived: for a stream, globs of the columns and of the findings' reasons that `epireel shift` moves with it.
            Of several globs that fit, the longest counts. A tactile stream has `<stream>_*` by itself. Another
            stream moves with it if its whole name is here.
        calibration: JSON values.
        intrinsics: the keys under which `calibration` has, at any depth, the focal lengths in x and y, the centre in
            x and y, the width and the height. A resized store has them scaled.
        features: for a recording that came as a LeRobot dataset, its features as declared. Export gives them back.
        original_keys: the source's own name for `state`, `action` and each stream, where it had another.
        decisions: what was decided, as JSON values. A mapping reads two: "no_action_where" names a column of flags for
            the rows that have no valid action, and "split" the id's last folder, if that is not part of the dataset.
        notes: sentences for the user, which are printed and kept.
        not_kept: what the store does not keep of the recording, in words.
        source_metadata: the recording's own metadata, as JSON values.
    """

    fps: float | None = None
    declared_fps: float | None = None
    timestamps_ns: ArrayLike | None = None
    trusts_times: bool = False
    streams: Mapping[str, StreamSpec] = field(default_factory=dict)
    state: ArrayLike | None = None
    state_valid: ArrayLike | None = None
    state_vector: Vector | None = None
    action: ArrayLike | None = None
    action_valid: ArrayLike | None = None
    action_vector: Vector | None = None
    absent: Mapping[str, Sequence[int]] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    precise_columns: Collection[str] = ()
    column_spaces: Mapping[str, str] = field(default_factory=dict)
    signals: Mapping[str, Any] = field(default_factory=dict)
    findings: Sequence[Span] = ()
    segments: Sequence[tuple[int, int]] | None = None
    held_out: Sequence[Span] | None = None
    task: str | None = None
    task_spans: Sequence[Span] = ()
    outcome: str | None = None
    embodiment: str | None = None
    is_robot: bool | None = None
    sim: bool | None = None
    date: str | None = None
    recording: str | None = None
    alignment: str = "index"
    clock: str | None = None
    request: Request | None = None
    plots: Mapping[str, Sequence[str]] = field(default_factory=dict)
    derived: Mapping[str, Sequence[str]] = field(default_factory=dict)
    calibration: Mapping[str, Any] = field(default_factory=dict)
    intrinsics: Sequence[str] = ()
    features: Mapping[str, Any] = field(default_factory=dict)
    original_keys: Mapping[str, str] = field(default_factory=dict)
    decisions: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    not_kept: Sequence[str] = ()
    source_metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StoredSpec(EpisodeSpec):
    """An episode of a store, read as a source. See `Draft` for the last two."""

    mapping: Mapped | None = None
    digests: Mapping[str, str] = field(default_factory=dict)
    shared_files: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Options:
    """The options that change what is stored. They are part of an episode's fingerprint."""

    profile: str = "exact"
    resize: tuple[int, int] | None = None
    of_sources: Mapping[str, Any] = field(default_factory=dict)
    """The values of the options that sources declare."""
    mapping: dict[str, Any] | None = None
    """In its one spelling, which `Mapping.recorded` gives."""

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            raise UsageError(f"profile must be one of {', '.join(PROFILES)}, not {self.profile!r}.")
        if self.resize is not None:
            object.__setattr__(self, "resize", limits.picture_size("resize", self.resize))
            if self.profile == "exact":
                raise UsageError("Resized pictures are not exact. Use --resize with --profile seek or raw.")

    def recorded(self) -> dict[str, Any]:
        mapping = {"mapping": self.mapping} if self.mapping else {}
        return {"profile": self.profile, "resize": self.resize, **self.of_sources, **mapping}

    @classmethod
    def from_recorded(cls, recorded: dict[str, Any]) -> Self:
        of_sources = dict(recorded)
        profile, resize = of_sources.pop("profile", cls.profile), of_sources.pop("resize", None)
        mapping = of_sources.pop("mapping") if isinstance(recorded.get("mapping"), dict) else None
        return cls(profile, resize, of_sources, mapping)
