"""The store's format: layout, storage, records, catalog, columns and the video codec."""

VERSION = "1.2.0"
FORMAT_VERSION = 1
