"""Plain text: each line is a string."""

from __future__ import annotations

import numpy as np

from stoker.formats.arrow import Complaints
from stoker.formats.text.framing import Syntax
from stoker.formats.text.lines import Lines, Origin, not_text
from stoker.formats.text.stream import Place
from stoker.runtime.chunk import Block, Chunk, Columns
from stoker.runtime.frozen import frozen
from stoker.runtime.nests import Layout
from stoker.storage.files import Files


@frozen
class PlainText:
    encoding: str | None
    in_python = False

    def begin(self, files: Files, number: int) -> tuple[Origin, Syntax, Place]:
        return Origin(files.paths[number]), Syntax(), Place(encoding=self.encoding)

    def parse(self, chunk: Chunk) -> tuple[Block, Complaints]:
        assert isinstance(chunk.block, Lines)
        complaints: Complaints = {}
        try:
            lines = np.fromiter(chunk.block.text().decode().split("\n"), object, len(chunk))
        except UnicodeDecodeError:
            lines = np.full(len(chunk), "", object)
            for number, row in enumerate(chunk.block.listed()):
                try:
                    lines[number] = row.decode()
                except UnicodeDecodeError as error:
                    complaints[number] = not_text(error)
        return Columns(Layout(), [lines], chunk.block.nbytes() + lines.nbytes), complaints
