"""React: hand-held tactile sensors, RGB-D cameras and tracked poses.

As in every source, `source` finds recordings, `describe` makes an episode of one, `reference` reads it a second time
for verify, and `sample` writes examples.
`task_folder` reads the index files, and `latency` decides the tactile shift.
"""
