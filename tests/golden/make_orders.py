"""How v1/orders.json was made: with release 1.0.0 installed, on the folder that support.recordings.mixed_tree writes.

python make_orders.py RECORDINGS
"""

import json
import sys
import tempfile
from pathlib import Path

import epireel

sys.path.append(str(Path(__file__).parents[1]))
from support.orders import orders

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as store:
        epireel.convert(sys.argv[1], store, workers=1, progress=False)
        found = orders(epireel.open(store))
    with (Path(__file__).with_name("v1") / "orders.json").open("x") as file:
        file.write(json.dumps(found, indent=1) + "\n")
