"""TFRecord files as they were at one moment, and how each is compressed."""

from __future__ import annotations

from collections.abc import Sequence

from stoker import _native
from stoker.formats.tfrecord.faults import Where
from stoker.storage import compression
from stoker.storage.files import Files, Version

HEADER_BYTES = 12
FRAME_BYTES = 16


class RecordFiles(Files):
    def __init__(self, paths: Sequence[str], versions: Sequence[Version]) -> None:
        super().__init__(paths, versions)
        self._compressions: dict[int, str | None] = {}

    def compression(self, number: int) -> str | None:
        """By content, whatever the name. A header's checksum decides first, since magic bytes can mislead."""
        if number not in self._compressions:
            head = self.read(number, 0, HEADER_BYTES)
            plain = len(head) == HEADER_BYTES and _native.header_is_intact(head)
            found = None if plain else compression.sniff(head)
            if found and len(head) == HEADER_BYTES and _native.mend_header(head) >= 0:
                found = None  # A plain file whose first header has one damaged byte.
            self._compressions[number] = found
        return self._compressions[number]

    def where(self, number: int, record: int, offset: int) -> Where:
        return Where(self.paths[number], record, offset, self._compressions.get(number) is not None)
