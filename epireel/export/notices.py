"""What a user should know about the tasks and pictures as they were written."""

from collections import Counter

from epireel.common.text import counted
from epireel.export.dataset import Dataset
from epireel.export.features import Camera
from epireel.export.packets import Obstacle
from epireel.export.pictures import Images, Video
from epireel.export.tasks import NO_TASK, Tasks


class PictureNotices:
    def __init__(self, cameras: dict[str, Camera]) -> None:
        self._cameras = cameras
        self._encoded = Counter[tuple[str, bool, Obstacle]]()
        self._at_cuts = Counter[tuple[str, bool]]()
        self._as_png, self._slow = Counter[str](), Counter[str]()

    def add(self, pictures: dict[str, Video | Images]) -> None:
        for key, each in pictures.items():
            name = self._cameras[key].name
            if isinstance(each, Images):
                self._as_png[name] += not each.are_copied
            elif each.why_encoded:
                self._encoded[name, each.is_lossless, each.why_encoded] += 1
            else:
                self._at_cuts[name, each.is_lossless] += each.encoded_frames
                self._slow[name] += each.hides_keyframes

    def sentences(self, dataset: Dataset) -> list[str]:
        episodes = counted(dataset.episodes, "episode")
        told = [
            f"{name} was re-encoded, {_loss(is_lossless)}, in {count:,} of {episodes}: {obstacle}."
            for (name, is_lossless, obstacle), count in sorted(self._encoded.items())
        ]
        told += [
            f"{name} has {counted(count, 'frame')} encoded anew, {_loss(is_lossless)}, where a cut falls inside a GOP."
            for (name, is_lossless), count in (+self._at_cuts).items()
        ]
        told += [
            f"{name} is PNG images of the store's pixels, without loss, in {count:,} of {episodes}."
            for name, count in (+self._as_png).items()
        ]
        told += [
            f"{name} has open GOPs in {count:,} of {episodes}. LeRobot would seek past frames, so their keyframes are "
            "not marked, and random reads are slow."
            for name, count in (+self._slow).items()
        ]
        for key, formats in dataset.formats.items():
            if len(kinds := sorted({f"{each.codec} {each.pixel_format}" for each in formats})) > 1:
                told.append(f"The files of {key} are {' and '.join(kinds)}. meta/info.json names the commonest.")
        return told


def _loss(is_lossless: bool) -> str:
    return "without loss" if is_lossless else "with some loss"


def task_notices(tasks: Tasks) -> list[str]:
    told = []
    if tasks.episodes_without:
        told.append(
            f'The task is "{NO_TASK}" for {counted(len(tasks.episodes_without), "episode")} of the store. Set one with '
            "`epireel label --set-task`, and export again."
        )
    if tasks.fillers:
        told.append(f"The table of tasks has {counted(tasks.fillers, 'filler')}, so that the original indices hold.")
    return told
