"""What PH2D's files and datasets are called."""

from epireel.converters.api import Vector

# MERGED from names.py: What PH2D's files and datasets are called.


METADATA = "ph2d_metadata.json"
FILE = "episode.hdf5"
CAMERAS = {"image_left": "observation.image.left", "image_right": "observation.image.right"}
STATE, ACTION = "observation.state", "action"


# MERGED from slots.py: What the 128 values of PH2D's state and action mean.


ALOHA = "sim_aloha"
_POINTS = ("palm", "thumb", "index", "middle", "ring", "little")


def vector(embodiment: str | None, width: int) -> Vector:
    is_aloha = embodiment == ALOHA
    named = (_aloha_slots() if is_aloha else _unified_slots()) if width == 128 else {}
    slots = [named.get(slot, (f"{'unused' if named else 'value'}_{slot}", "")) for slot in range(width)]
    # The 128 slots are one layout for people and robots, which is the dataset's point. Other widths have no names.
    space = f"ph2d/{'aloha' if is_aloha else 'unified'}" + ("" if named else f"-{width}@{embodiment}")
    return Vector(space, [name for name, _ in slots], [unit for _, unit in slots])


def _aloha_slots() -> dict[int, tuple[str, str]]:
    parts = [*((f"joint_{number}", "rad") for number in range(6)), ("gripper", "")]
    return dict(enumerate((f"{side}_{part}", unit) for side in ("left", "right") for part, unit in parts))


def _unified_slots() -> dict[int, tuple[str, str]]:
    def pose(name: str) -> list[tuple[str, str]]:
        return [(f"{name}_{axis}", "m") for axis in "xyz"] + [
            (f"{name}_r{i}{j}", "") for i in (0, 1) for j in (0, 1, 2)
        ]

    def hand(side: str) -> list[tuple[str, str]]:
        return [(f"{side}_{point}_{axis}", "m") for point in _POINTS for axis in "xyz"]

    joints = [
        (f"{side}_{part}_joint_{number}", "rad")
        for side in ("left", "right")
        for part, count in (("arm", 7), ("hand", 6))
        for number in range(count)
    ]
    runs = {0: pose("head"), 10: hand("left"), 30: pose("right_wrist"), 40: hand("right"), 80: pose("left_wrist")}
    return {start + step: slot for start, run in (runs | {100: joints}).items() for step, slot in enumerate(run)}
