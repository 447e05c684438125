"""Video in a store: a chunk is an MP4 of packets, followed by an index of its own.

`chunk` is that index. `decoder` turns packets into frames, and `pixels` turns frames into RGB or depth. `encoder` and
`remux` write chunks and other MP4 files. `codec` serves chunks to plain Zarr. `bitstream`, `h264` and `hevc` read
packet headers, from which `faults` finds lost packets and changes of format. `versions` hides how PyAV's releases
differ.
"""

CODEC_NAME = "epireel.video"
