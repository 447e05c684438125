"""How copied/ was made, with epireel 1.0.0: a store and its copy, each labelled after the copying."""

import tempfile
from pathlib import Path

import epireel
from epireel.converters.samples import write_samples

assert epireel.__version__ == "1.0.0"
(folder := Path(__file__).with_name("copied")).mkdir()
original, copy = folder / "original", folder / "copy"
with tempfile.TemporaryDirectory() as scratch:
    write_samples(recordings := Path(scratch, "recordings"), seconds=0.6, size=(24, 32))
    epireel.convert(recordings / "recordings_fail/20260602/episode_101000_5a3b1c01", original, outcome="failure")
epireel.label(original, bad=(2, 4), reason="hand")
epireel.label(original, bad=(10, 12), reason="blur")
epireel.convert(original, copy, profile="seek")
epireel.label(original, unmark=(10, 12))
epireel.label(copy, outcome="discard", bad=(7, 8), reason="hand")
