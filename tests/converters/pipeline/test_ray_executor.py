"""Conversion on a real Ray cluster of two nodes."""

import json
import shutil
import subprocess
import sys

import psutil
import pytest

import epireel
from support import objectstore
from support.cluster import ray_cluster
from support.commands import EPIREEL, command, converted
from support.recordings import karma_episode
from support.servers import refusing_port

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with objectstore.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture(scope="module")
def client_port():
    return objectstore.free_ports(1)[0]


@pytest.fixture(scope="module")
def cluster(port, client_port):
    with ray_cluster(objectstore.environment(port), client_port) as cluster:
        yield cluster


def start(cluster, *arguments, **options):
    address, environment, _ = cluster
    arguments = [*EPIREEL, "convert", *arguments, "--executor", "ray", "--ray-address", address]
    return subprocess.Popen(
        arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def content(store):
    """All but the random names of revisions, and where the recordings lay."""
    rows = store.catalog.drop_columns(["arrays", "table", "stamp", "path_under_src"]).to_pylist()
    return rows, [[file["sha256"] for file in episode.metadata["files"].values()] for episode in store]


def test_the_store_equals_the_one_made_by_processes(cluster, recordings, tmp_path):
    source = shutil.copytree(recordings, tmp_path / "in")
    (source / "PH2D" / "001-grasp" / "processed_episode_9.hdf5").write_text("not HDF5")
    process = start(cluster, "in", "--out", "ray", "--profile", "seek", cwd=tmp_path)
    output = process.communicate()[0]
    assert process.returncode == 1 and "[7/7]" in output and "6 converted, 0 skipped, 1 failed" in output, output
    assert "processed_episode_9.hdf5" in output
    assert content(epireel.open(tmp_path / "ray")) == content(converted(recordings, tmp_path / "local", profile="seek"))


def test_workers_write_to_s3_themselves(cluster, port, recordings, store, monkeypatch):
    with objectstore.proxy(port) as drivers_way:
        driver = (cluster[0], cluster[1] | objectstore.environment(drivers_way.port), None)
        output = start(driver, recordings, "--out", "s3://lab/by-ray").communicate()[0]
    assert "6 converted" in output and not [path for _, path, _ in drivers_way.seen if "/c." in path]
    for name, value in objectstore.environment(port).items():
        monkeypatch.setenv(name, value)
    assert content(epireel.open("s3://lab/by-ray")) == content(store)


def test_workers_read_bags_rlds_and_hdf5_from_s3(cluster, port, tmp_path):
    for name in ("ros", "rlds", "hdf5"):
        command("sample", tmp_path / "in" / name, "--source", name)
    objectstore.client(port).put(str(tmp_path / "in"), "s3://lab/in", recursive=True)
    call = ["s3://lab/in", "--out", tmp_path / "ray", "--recorded-fps", "10"]
    output = start(cluster, *call).communicate()[0]
    local = converted(tmp_path / "in", tmp_path / "local", recorded_fps=10)
    assert set(local.catalog["source"].to_pylist()) == {"ros", "rlds", "hdf5"}
    by_ray = epireel.open(tmp_path / "ray")
    assert by_ray.catalog["fingerprint"] == local.catalog["fingerprint"], output
    assert "safe to delete" in command("verify", by_ray.name, "--deep", "--against", tmp_path / "in")
    assert f"{len(local)} skipped" in start(cluster, *call).communicate()[0]


def test_a_killed_workers_episode_is_retried_and_committed_once(cluster, tmp_path):
    first = karma_episode(tmp_path / "in", "episode_0", seconds=20, size=(144, 192))
    for number in range(1, 6):
        shutil.copytree(first, first.with_name(f"episode_{number}"))
    process, killed = start(cluster, tmp_path / "in", "--out", tmp_path / "store", "--profile", "seek"), []
    assert "converted" in process.stdout.readline()
    while not killed and process.poll() is None:
        workers = psutil.Process(cluster[2].pid).children(recursive=True)
        killed = [worker for worker in workers if "ray::run_job" in " ".join(worker.cmdline())][:1]
    killed[0].kill()
    assert "6 converted, 0 skipped, 0 failed" in process.communicate()[0]
    records = sorted(path.name for path in (tmp_path / "store" / "records").iterdir())
    assert len(list((tmp_path / "store" / "arrays.zarr").glob("karma*"))) == 6
    # The five copies have a second record, which gives them the first one's recording.
    assert [name.split(".")[-2] for name in records] == ["1", *"22222"]
    command("verify", tmp_path / "store", "--deep")


def test_an_out_that_the_workers_cannot_see_is_refused_before_the_work(cluster, recordings, tmp_path):
    with objectstore.s3_server(tmp_path / "other") as only_the_drivers:
        driver = (cluster[0], cluster[1] | objectstore.environment(only_the_drivers), None)
        process = start(driver, recordings, "--out", "s3://lab/unseen")
        output = process.communicate()[0]
    assert process.returncode == 2 and "cannot see s3://lab/unseen" in output and "[1/" not in output, output


def test_a_check_on_the_cluster_finds_what_one_here_does(cluster, store_path, tmp_path, own_store):
    flags = ["--json", "--executor", "ray", "--ray-address", cluster[0]]
    environment = cluster[1] | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([*EPIREEL, "check", own_store, *flags], env=environment, capture_output=True, text=True)
    here = epireel.check(store_path, read_only=True, workers=1)
    assert done.returncode == (not here.ok) and "checked karma/" in done.stderr, done.stderr
    assert json.loads(done.stdout)["lags"] == here.lags.to_pylist() and len(here.lags)


@pytest.mark.parametrize("way", ["flag", "variable"])
def test_a_driver_outside_the_cluster_converts_through_rays_client(cluster, client_port, recordings, tmp_path, way):
    address = f"ray://127.0.0.1:{client_port}"
    flags, variables = (["--ray-address", address], {}) if way == "flag" else ([], {"RAY_ADDRESS": address})
    arguments = [*EPIREEL, "convert", recordings / "PH2D", "--out", tmp_path / "ray", "--executor", "ray", *flags]
    for _ in range(4):  # on a busy machine Ray's own server may fail to start, before any of our work
        done = subprocess.run(arguments, env=cluster[1] | variables, capture_output=True, text=True)
        if "Starting Ray client server failed" not in done.stderr:
            break
    assert done.returncode == 0, done.stderr
    assert content(epireel.open(tmp_path / "ray")) == content(converted(recordings / "PH2D", tmp_path / "local"))


def test_a_missing_ray_client_is_reported_before_anything_is_written(recordings, tmp_path):
    code = "import sys; sys.modules['grpc'] = None; from epireel.cli import main; main()"
    with refusing_port() as nobody:
        flags = ["--out", tmp_path / "store", "--executor", "ray", "--ray-address", f"ray://127.0.0.1:{nobody}"]
        done = subprocess.run(
            [sys.executable, "-c", code, "convert", recordings, *flags], capture_output=True, text=True
        )
    assert done.returncode == 1 and 'pip install "ray[client]"' in done.stderr and not (tmp_path / "store").exists()
