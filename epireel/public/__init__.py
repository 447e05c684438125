"""The names that `import epireel` gives. They hold the reader's objects, and hand them to the tools."""

from epireel.schema.errors import require_pyarrow

require_pyarrow()
