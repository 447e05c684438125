"""The source for ROS 1 and 2 bags, and for other MCAP files.

`source` finds them. `storage` reads a file's messages, `decoders` gives them values, and `topics` gathers them in one
pass and chooses the clock. `cameras` and `images` make the streams, `joints` the state, and `describe` the episode.
"""
