"""LeRobot datasets of versions 2.0, 2.1 and 3.0.

As in every source, `source` finds recordings, `describe` makes an episode of one, `reference` reads it a second time
for verify, and `sample` writes examples.
`info` and `episode_list` read meta/, and `dataset` matches them with the files. `recordings` says what each episode
is made from, and `rows` and `clips` cut it out of shared tables and videos.
"""
