"""What the files of a karma episode are called."""

META = "session_meta.json"
VIDEO_SUFFIX = "-images-rgb.mp4"
TIMES_SUFFIX = "-rgb-timestamp.npy"
