"""`epireel verify`: a store against its own records, and against the originals. It writes nothing.

`run` checks each file against its record, and makes the report. For `--deep`, `pictures` decodes every frame. For
`--against`, `originals` pairs recordings with episodes, and asks each source for its *reference reading*: the recording
read a second time, in the slow and obvious way. `values` and `pictures` compare that with the episode, and `files`
lists whatever else is under SRC and not in the store. The originals are safe to delete only if nothing differs, no
stream is lossy, every recording under SRC was compared, and that list is empty.

The episode is read with the reader that training uses. The reference readings have their own code to read MCAP,
Parquet, HDF5 and images, to demux and decode video, to pair frames with rows, and to build states and actions. So a
fault in that part of conversion or reading shows as a difference.

Verify shares the following code with what it checks, and cannot find a fault in it:

- Finding recordings: which files are an episode's, and the times that LeRobot's episode list gives for a shared video.
- The JSON parser for metadata and index files, `slug`, and the rule for stray timestamps, whose rows are bad anyway.
- The checks for damage inside a video packet, and before PyAV 18 also the conversion from YUV to RGB.
- The rule for which columns move when `epireel shift` moves a stream.
- A mapping's arithmetic. `mapped` compares the source's own values, which stay in the store, and every picture.
- The split of a container file into its payload and the wrapper that the store keeps.

It also takes the record's decisions as given, such as a tactile shift. Each source's `reference` module names them. Of
the bad rows it checks only those that the reference reading names, such as rows without a frame.
"""
