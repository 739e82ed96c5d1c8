"""A real S3 server on loopback, for tests and benchmarks: SeaweedFS, whose program is `weed`."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

KEY, SECRET = "dummy-key-id", "dummy-secret-key"
READER, READER_SECRET = "dummy-reader-id", "dummy-reader-secret"  # may not write
BUCKET, PUBLIC_BUCKET = "data", "public"
INSTALL = "micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
_START_SECONDS = 120


def program() -> str | None:
    return shutil.which("weed", path=f"{Path(__file__).parent.parent}/.venv/seaweedfs/bin:{os.environ['PATH']}")


def only_loopback_is_up() -> bool:
    import psutil

    return [name for name, interface in psutil.net_if_stats().items() if interface.isup] == ["lo"]


def options(port: int) -> dict[str, Any]:
    return {"endpoint": f"http://127.0.0.1:{port}", "access_key_id": KEY, "secret_access_key": SECRET}


def client(port: int, bucket: str = BUCKET, **more: Any) -> Any:
    from obstore.store import S3Store

    return S3Store(bucket, client_options={"allow_http": True}, **options(port), **more)


@contextlib.contextmanager
def server(folder: Path) -> Iterator[int]:
    """Gives its port, once `BUCKET` can be written."""
    identities = [
        {"name": "owner", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
        {
            "name": "reader",
            "credentials": [{"accessKey": READER, "secretKey": READER_SECRET}],
            "actions": ["Read", "List"],
        },
        {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [program(), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += [f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.peers=none", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with open(folder / "log", "wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as weed:
        try:
            _await_writes(weed, ports["s3.port"], folder / "log")
            yield ports["s3.port"]
        finally:
            weed.kill()


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _await_writes(weed: subprocess.Popen[bytes], port: int, log: Path) -> None:
    from obstore.exceptions import BaseError

    store, deadline = client(port, retry_config={"max_retries": 0}), time.monotonic() + _START_SECONDS
    while True:
        try:
            store.put("ready", bytes(1 << 16))  # The server makes the bucket with its first object.
            return
        except (BaseError, OSError) as error:
            if weed.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}") from error
            time.sleep(0.1)
