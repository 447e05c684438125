"""Removed by the after script."""

from epireel.readers.windows.spec import FIELD as FIELD
