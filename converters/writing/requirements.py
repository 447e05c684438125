"""What an older reader would get wrong about a new episode, so that it refuses the episode instead."""

from epireel.schema.record import Description, Key
from epireel.schema.video.index import PNG, Coding


def requirements(description: Description, keys: list[Key], codings: list[Coding]) -> list[str]:
    uses = {
        "depth_table": any(coding.depth_table for coding in codings),
        "grey16": any(key.kind == "grey16" for key in keys),
        "mirrored": any(coding.mirrored for coding in codings),
        # It would decode the next video with the sets that this one left in its decoder.
        "parameter_sets": any(coding.parameters_vary for coding in codings),
        "png": any(coding.codec == PNG for coding in codings),
        "task_spans": bool(description.task_spans),
    }
    return [name for name, is_used in uses.items() if is_used]
