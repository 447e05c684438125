"""What PH2D's files and datasets are called."""

METADATA = "ph2d_metadata.json"
FILE = "episode.hdf5"
CAMERAS = {"image_left": "observation.image.left", "image_right": "observation.image.right"}
STATE, ACTION = "observation.state", "action"
