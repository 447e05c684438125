"""Reading stores. Nothing here writes, or knows a source's file layout."""

from epireel.schema.errors import require_pyarrow

require_pyarrow()
