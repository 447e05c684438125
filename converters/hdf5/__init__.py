"""HDF5 files of any layout but PH2D's. Arrays of one length are the rows, and a known layout says what they mean.

`source` finds the episodes, `describe` sorts their datasets, `layouts` and `droid` have what is known of each layout,
and `pictures` makes the streams. `reference` reads an episode a second time for verify, and `sample` writes examples.
"""
