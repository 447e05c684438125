from epireel.schema.video.bitstream import fails_own_checksum, strict_options

__all__ = ["fails_own_checksum", "strict_options"]
