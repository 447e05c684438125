from epireel.converters.formats.pictures import ImageFrames, PixelFrames
from epireel.converters.formats.wrappers import is_only_pixels

__all__ = ["ImageFrames", "PixelFrames", "is_only_pixels"]
