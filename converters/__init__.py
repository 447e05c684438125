"""Recordings in, stores out: a package for each source, and every write to a store."""

from epireel.schema.errors import require_pyarrow

require_pyarrow()
