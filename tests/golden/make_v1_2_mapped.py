"""How `v1.2/mapped/` was made: a recording that was converted whole, and then cut, at a new rate and in a layout."""

import shutil
import sys
from pathlib import Path

import epireel

sys.path.append(str(Path(__file__).parents[1]))
from support.mapped import with_flag

MAPPING = {
    "fps": 15,
    "rules": [
        {"where": "source=karma", "state": {"from": "state", "take": [0], "as": ["other"]}},
        {
            "streams": {"view": "top"},
            "state": {"from": "state", "take": ["row"], "as": ["row"], "scale": 2},
            "cut": {"while": "engaged"},
        },
    ],
}

if __name__ == "__main__":
    shutil.rmtree(folder := Path(__file__).with_name("v1.2") / "mapped", ignore_errors=True)
    source = with_flag(folder / "cubes", [*range(2, 9), *range(12, 17)], length=18)
    epireel.convert(source, folder / "store")
    epireel.convert(source, folder / "store", mapping=MAPPING, overwrite=True)
