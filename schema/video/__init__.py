"""Picture chunks: their index, and how their packets become pixels."""

CODEC_NAME = "epireel.video"
