"""PH2D: head-camera demonstrations by people and humanoid robots, one HDF5 file an episode.

As in every source, `source` finds recordings, `describe` makes an episode of one, `reference` reads it a second time
for verify, and `sample` writes examples.
It needs nothing else, so it is the package to copy for a new source.
"""
