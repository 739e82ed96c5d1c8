"""A test's own folder on the S3 server, which Stoker reaches through the proxy."""

import uuid
from datetime import timedelta
from pathlib import Path

from benchmarks import s3

QUICK_RETRIES = {"max_retries": 4, "backoff": {"init_backoff": 0.002}}


class Bucket:
    def __init__(self, port, proxy):
        self.proxy, self.client, self.prefix = proxy, s3.client(port), uuid.uuid4().hex
        self.url = f"s3://{s3.BUCKET}/{self.prefix}"
        self.options = s3.options(proxy.port) | {"retry_config": QUICK_RETRIES}

    def put(self, name, data):
        self.client.put(f"{self.prefix}/{name}", data, use_multipart=False)
        return f"{self.url}/{name}"

    def upload(self, folder):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(path.relative_to(folder).as_posix(), path.read_bytes())
        return self.url

    def names(self):
        return sorted(meta["path"].removeprefix(f"{self.prefix}/") for meta in self.client.list(self.prefix).collect())

    def signed(self, name, seconds=600):
        import obstore

        return obstore.sign(s3.client(self.proxy.port), "GET", f"{self.prefix}/{name}", timedelta(seconds=seconds))

    def fetched(self):
        """The bytes that have been sent since this was last asked."""
        sent, self.proxy.requests = self.proxy.sent_bytes(), []
        return sent
