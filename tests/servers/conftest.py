"""Starts real servers on loopback, and stops them afterwards."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg
import pytest

sys.path.append(str(Path(__file__).parent.parent / "tuning"))  # for its harness

# Ray reads these as it is imported. The first keeps it on loopback.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

_NUMBERS = itertools.count()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def free_port():
    return _free_port()


@pytest.fixture(scope="session")
def postgres_server():
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "install a PostgreSQL server, such as Debian's `postgresql`"
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            path = Path(initdb).resolve().with_name(program)
            subprocess.run([path, "-D", "data", *arguments], cwd=folder, user=user, check=True)

        port = _free_port()
        run("initdb", "--username=tuner", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "--wait", "--log=log", f"--options=-h 127.0.0.1 -p {port} -k {folder}")
        try:
            yield f"postgresql://tuner@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "stop", "--wait", "--mode=immediate")


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    name = f"tuning{next(_NUMBERS)}"
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgres_server}/{name}"


@pytest.fixture
def ray_cluster(monkeypatch):
    """Two nodes of one CPU each."""
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, this process asks cloud metadata services where it is.
    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: None)
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(
                    num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, no_monitor=True
                )
            yield cluster
        finally:
            cluster.shutdown()
