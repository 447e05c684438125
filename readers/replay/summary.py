"""Removed by the after script."""

from epireel.readers.replay.run import ReplayError as ReplayError
from epireel.readers.replay.run import ReplaySummary as ReplaySummary
