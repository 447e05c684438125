"""Forge's side of `bags`. It runs in Forge's environment, and does not import epireel.

Forge 0.2.0's own command converts no bag of JPEGs: its MCAP reader leaves their size at 0, and its other reader leaves
them out. So this gives its reader and writer the size. It also makes a row for each picture, not each joint message.
"""

import sys
from pathlib import Path

from forge.formats.lerobot_v3.writer import LeRobotV3Writer, LeRobotV3WriterConfig
from forge.formats.mcap import generate_config
from forge.formats.mcap.reader import MCAPReader


class SizedReader(MCAPReader):
    def _image_from_dict(self, cam_name, info):
        image = super()._image_from_dict(cam_name, info)
        image.height, image.width = 480, 640
        return image


bag, out = map(Path, sys.argv[1:])
config = generate_config(bag).config
config.sync.primary = next(name for name in config.fields if name.startswith("observation.images."))
LeRobotV3Writer(LeRobotV3WriterConfig(fps=30)).write_dataset(SizedReader().read_episodes(bag, config), out)
assert len(list(out.rglob("*.mp4"))) == 2
