import cv2
import numpy as np
import pytest

from epireel.converters.api import ImageFrames
from support.fuzzing import mutations


@pytest.mark.pins
@pytest.mark.parametrize("setting", [(), (cv2.IMWRITE_JPEG_RST_INTERVAL, 2), (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)])
def test_a_jpeg_counts_as_good_only_if_it_decodes_whatever_comes_before_it(setting):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    good = cv2.imencode(".jpg", pixels, setting)[1].tobytes()
    size = good.index(b"\x08\0\x20\0\x30") + 5  # a huge size would fail all of them
    images = [each for rest in mutations(good[size:], 300) for each in (good, good[:size] + rest)]

    def decodes(image):
        is_whole = image[:2] == b"\xff\xd8" and image.rstrip(b"\0")[-2:] == b"\xff\xd9"
        return is_whole and np.shape(cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR)) == pixels.shape

    is_good = ImageFrames("camera", len(images), images.__getitem__).usual_rows() == np.arange(len(images))
    assert is_good.tolist() == list(map(decodes, images)) and not is_good.all()
