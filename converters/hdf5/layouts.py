"""What the datasets of an episode mean: in ALOHA's layout, in robomimic's, and as far as names say it, in any other."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from epireel.converters.api import Span, Vector, hdf5, limits, text_spans, vector_candidates

QPOS = "observations/qpos"

_JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
_ALOHA_NAMES = [f"{side}_{joint}" for side in ("left", "right") for joint in _JOINTS]
_ARM = ("eef_pos", "eef_quat", "gripper_qpos")
# What each framework's own policies are given, best first. Last comes the simulator's whole state.
_DEMO_STATES = (
    [f"obs/robot{number}_{part}" for number in (0, 1) for part in _ARM],
    [f"obs/robot0_{side}_{part}" for side in ("right", "left") for part in _ARM],
    [f"obs/robot0_{part}" for part in _ARM],
    ["obs/ee_states", "obs/gripper_states"],
    ["obs/eef_pos", "obs/eef_quat", "obs/gripper_pos"],
    ["obs/joint_pos"],
    ["states"],
)
_RATES = ("fps", "frame_rate", "control_freq", "control_frequency")
_TASKS = ("language_instruction", "instruction", "task_description", "language_raw", "prompt", "task")


@dataclass(frozen=True)
class Joined:
    """A state or an action: the datasets that are joined into it, and its names if the layout has any."""

    paths: Sequence[str] = ()
    vector: Vector | None = None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What is known of an episode before its arrays are read."""

    name: str | None
    """None if it is not a known one."""
    state: Joined = Joined()
    action: Joined = Joined()
    setup: str | None = None
    """The robot and its controller, or the environment. Values of one width mean the same only where this is equal."""
    fps: float | None = None
    clock: tuple[str, int] | None = None
    """The dataset that has each row's time, and the nanoseconds in its unit."""
    is_swapped: bool = False
    """Its JPEGs and PNGs have red and blue swapped."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Patterns of the paths of pictures that must not become streams, each with the reason."""
    labels: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the EpisodeSpec."""


def aloha(found: hdf5.Contents) -> Layout:
    """Other robots are recorded in this layout too, so only two arms of 7 values are taken for an ALOHA."""

    def joined(path: str, space: str) -> Joined:
        if path not in found.datasets:
            return Joined()
        fits = (found.datasets[path].shape or ())[1:] == (len(_ALOHA_NAMES),)
        return Joined([path], Vector(space, _ALOHA_NAMES) if fits else None)

    state, sim = joined(QPOS, "aloha/joints"), found.attributes.get("sim")
    labels = {"embodiment": "aloha" if state.vector else None, "is_robot": True}
    return Layout(
        name="aloha",
        state=state,
        action=joined("action", "aloha/joint-targets"),
        fps=_stated_rate(found.attributes),
        is_swapped=True,
        labels=labels | {"sim": bool(sim) if isinstance(sim, int) else None},
    )


def robomimic(found: hdf5.Contents) -> Layout:
    """Also that of robosuite, LIBERO and Isaac Lab."""
    attributes, datasets = found.attributes, found.datasets
    arguments = _object(attributes.get("env_args"))
    settings = _object(attributes.get("env_info")) | _object(arguments.get("env_kwargs"))
    environment = text(arguments.get("env_name")) or text(settings.get("env_name")) or text(attributes.get("env"))
    robots = settings.get("robots")
    robot = text("+".join(map(str, robots)) if isinstance(robots, list) else robots)
    controller = _controller(_object(settings.get("controller_configs")))

    def fits(path: str) -> bool:
        return path in datasets and (datasets[path].shape or ())[:1] == (datasets["actions"].shape or ())[:1]

    state = next((paths for paths in _DEMO_STATES if all(map(fits, paths))), [])
    vector = None
    if (
        state == ["states"]
        and datasets["states"].ndim == 2
        and (width := datasets["states"].shape[1]) <= hdf5.WIDEST_COLUMN
    ):
        # It has the objects too, so it means the same only within one environment.
        vector = Vector(f"hdf5/states-{width}@{environment}/{robot}", [f"states_{n}" for n in range(width)])
    left_out = {"next_obs/.*": "the pictures of the next row, which a policy must not see"}
    if problem := _object(attributes.get("problem_info")):
        left_out["obs/.*_depth"] = "LIBERO's depth buffer, which is not distances"
    instruction = problem.get("language_instruction") or _object(attributes.get("ep_meta")).get("lang")
    return Layout(
        name="robomimic",
        state=Joined(state, vector),
        action=Joined(["actions"]),
        setup=f"{robot}/{controller}" if robot and controller else environment,
        fps=_stated_rate(attributes | settings) or _simulated_rate(_object(arguments.get("sim_args"))),
        left_out=left_out,
        labels={
            "task": text(instruction),
            "embodiment": robot,
            "is_robot": True,
            "sim": True if "model_file" in attributes or (environment or "").startswith("Isaac-") else None,
            "date": date(attributes.get("date"), "%m-%d-%Y"),
        },
    )


def _controller(settings: Mapping[str, Any]) -> str | None:
    """From robosuite 1.5 on, each part of the body has its own."""
    if "type" not in settings:
        return None
    is_absolute = settings.get("control_delta") is False or settings.get("input_type") == "absolute"
    parts = _object(settings.get("body_parts"))
    parts = _object(parts.get("arms")) | parts
    own = [_controller({**_object(parts[name]), "body_parts": None}) for name in sorted(parts)]
    return "/".join([str(settings["type"]), *(["absolute"] if is_absolute else []), *filter(None, own)])


def unknown(found: hdf5.Contents, widths: Mapping[str, int]) -> Layout:
    """`widths` are those of the vectors that have a value for each row. A choice among several is a mapping's."""
    state, action = (vector_candidates(part, widths) for part in ("state", "action"))
    return Layout(
        name=None,
        state=Joined(state if len(state) == 1 else ()),
        action=Joined(action if len(action) == 1 else ()),
        fps=_stated_rate(found.attributes),
    )


def usual_labels(values: Mapping[str, Any]) -> dict[str, Any]:
    """The task and the outcome, where attributes or datasets have them under their usual names."""
    success = values.get("success")
    success = success[0] if isinstance(success, list) and len(success) == 1 else success
    return {
        "task": next(filter(None, (text(values.get(name)) for name in _TASKS)), None),
        "outcome": ("success" if success else "failure") if success in (0, 1) else None,
    }


def changing_task(columns: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Where a text for each row has the instruction, and it changes."""
    runs = text_spans(next((columns[name] for name in _TASKS if name in columns), ()))
    spans = [Span(run.start, run.stop, task) for run in runs if (task := text(run.reason))]
    return {"task": spans[0].reason, "task_spans": spans if len(spans) > 1 else ()} if spans else {}


def text(value: object) -> str | None:
    """LIBERO puts quotes around some instructions, and a lone text is often saved as an array of one."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return re.sub(r'^"([^"]*)"$', r"\1", value.strip()) or None if isinstance(value, str) else None


def date(value: object, pattern: str) -> str | None:
    with suppress(ValueError):
        return datetime.strptime(str(value), pattern).date().isoformat()
    return None


def _object(value: object) -> dict[str, Any]:
    """A JSON object, which may still be text. The attribute itself is kept even if it is none."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}


def _positive(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 < value < limits.ROWS else None


def _stated_rate(values: Mapping[str, Any]) -> float | None:
    return next(filter(None, (_positive(values.get(name)) for name in _RATES)), None)


def _simulated_rate(simulation: Mapping[str, Any]) -> float | None:
    """Isaac Lab acts once in every `decimation` steps of `dt` seconds."""
    period = math.prod(_positive(simulation.get(name)) or 0 for name in ("dt", "decimation"))
    return round(1 / period, 6) if period else None
