"""The protocol against openpi's own client, which lives in an environment of its own."""

import json
import subprocess

import pytest

import epireel
from support.commands import EPIREEL
from support.recordings import number_of
from support.shared import REPOSITORY

pytestmark = pytest.mark.heavy
PEER = """
import json, pathlib, sys
from openpi_client import msgpack_numpy, websocket_client_policy
request = msgpack_numpy.unpackb(max(pathlib.Path(sys.argv[1]).glob("*/*.msgpack")).read_bytes())
client = websocket_client_policy.WebsocketClientPolicy("127.0.0.1", int(sys.argv[2]))
reply = client.infer(request)
kinds = {key: value if key == "task" else [value.dtype.name, *value.shape] for key, value in request.items()}
picture = request["top_camera-images-rgb"].transpose(1, 2, 0).tolist()
print(json.dumps([kinds, picture, reply["actions"].tolist(), client.get_server_metadata()]))
"""


def test_openpi_decodes_our_requests_and_talks_to_serve(store, tmp_path):
    with subprocess.Popen(
        [*EPIREEL, "serve", "--port", "0", "--out", tmp_path], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            uri = server.stdout.readline().split()[2]
            epireel.replay(store[1:2], uri)
            peer = [REPOSITORY / ".venv-openpi/bin/python", "-c", PEER, tmp_path, uri.rpartition(":")[2]]
            kinds, picture, actions, metadata = json.loads(subprocess.check_output(peer, env={}))
        finally:
            server.terminate()
    pictures = {f"{name}_camera-images-rgb": ["uint8", 3, 48, 64] for name in ("top", "left", "right")}
    assert kinds == {"task": "fold the towel", "state": ["float32", 14], **pictures} and number_of(picture) == 30
    assert actions == [store[1]["state"][30].tolist()] and metadata["stand_in"]
