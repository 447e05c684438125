"""A real Ray cluster of two nodes, bound to loopback, that reports nothing and asks no cloud about itself."""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

_RUN = """
import sys
from ray.cluster_utils import Cluster
port = int(sys.argv[1]) or None
node = dict(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=100 << 20)
cluster = Cluster(initialize_head=True, head_node_args=dict(node, include_dashboard=False, ray_client_server_port=port))
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextmanager
def ray_cluster(extra_environment=None, client_port=0):
    """Gives its address, the environment that a driver needs, and the process under which it runs.

    With `client_port` it also serves ray://127.0.0.1:PORT.
    """
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:  # short, for socket paths
        # Without this file Ray asks the metadata servers which cloud it is in, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "no_proxy": "*",
            "no_grpc_proxy": "127.0.0.1,localhost",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        settings["RAY_worker_niceness"] = "0"  # or its workers starve beside other tests
        settings["GRPC_ENABLE_FORK_SUPPORT"] = "0"  # Ray's client server forks while gRPC's threads run
        environment = os.environ | settings | (extra_environment or {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", _RUN, str(client_port)], env=environment, **pipes) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:"), address
            yield address, environment, process
