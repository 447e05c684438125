"""A store of one episode with one stream, made by the real writer from any video and any row map."""

from unittest import mock

import av
import numpy as np

import epireel
from epireel.common.progress import Progress
from epireel.converters.formats import pictures
from epireel.converters.formats.video_file import VideoFile
from epireel.converters.writing.draft import make_draft
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.spec import EpisodeSpec, Options, StreamSpec
from epireel.converters.writing.writer import write_episode
from epireel.schema.record import Fingerprint, to_fields
from epireel.schema.storage import open_storage
from support.recordings import rgb


def stored_video(path, out, rows=None, chunk_rows=4096, **options):
    """Gives the stream, and the path of its Zarr array."""
    video = VideoFile(path, path.name)
    rows = np.arange(video.count) if rows is None else np.asarray(rows)
    spec = EpisodeSpec(fps=30, state=np.zeros(len(rows)), streams={"video": StreamSpec(video, rows)})
    draft = make_draft(spec, "test", dict.fromkeys(("source", "recording", "source_folder"), "test"))
    storage = open_storage(out)
    with (
        transaction(storage, Progress(False), create=True) as writing,
        mock.patch.object(pictures, "_MOST_ROWS", chunk_rows),
    ):
        writing.begin()
        record = write_episode(storage, writing.run, "test", draft, Options(**options), Fingerprint("", "", {}))
        writing.commit(to_fields(record))
    return epireel.open(out)[0]["video"], out / record.arrays / "video"


def upright_frames(path):
    """A plain decode, turned as the file asks."""
    with av.open(str(path)) as container:
        for frame in container.decode(video=0):
            yield np.rot90(rgb(frame), frame.rotation // 90)
