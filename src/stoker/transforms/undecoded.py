"""Makes readers that decode images themselves hand their bytes to a `DecodeImage` that follows.

It decodes only what a crop needs, and refuses a large image before decoding it.
"""

from __future__ import annotations

import dataclasses
from typing import Any, BinaryIO

from stoker.formats.loading.images import EXTENSIONS
from stoker.formats.webdataset.decoding import Decoder
from stoker.formats.webdataset.samples import Sample
from stoker.formats.webdataset.source import WebDataset
from stoker.formats.whole_files import WholeFiles
from stoker.operators.buffered_shuffle import BufferedShuffle
from stoker.operators.combine import Concatenate
from stoker.operators.element import Prefetch
from stoker.operators.mix import Mix
from stoker.plan.node import Node
from stoker.runtime.frozen import frozen
from stoker.storage.files import Files
from stoker.transforms.fields import Key


def leaving_encoded(node: Node, key: Key | None) -> Node:
    if isinstance(node, WebDataset) and not node.decoder.loaders.keys() & set(EXTENSIONS):
        decoder, names = node.decoder, EXTENSIONS if key is None else (key,)
        return dataclasses.replace(
            node, decoder=_Members(decoder.extensions, decoder.loaders, decoder.turnstile, names)
        )
    if isinstance(node, WholeFiles) and node.names is None and key is None:
        return dataclasses.replace(node, loaders=dict.fromkeys(EXTENSIONS, _read) | dict(node.loaders))
    # These never look at a value, nor at whether a row has failed.
    blind = node.picks_positions or isinstance(node, BufferedShuffle | Concatenate | Mix)
    if blind or isinstance(getattr(node, "step", None), Prefetch):
        return node.over(*(leaving_encoded(parent, key) for parent in node.parents))
    return node


def _read(file: BinaryIO) -> bytes:
    return file.read()


@frozen
class _Members(Decoder):
    names: tuple[Any, ...]  # Of these, the first that a sample has stays encoded.

    def element(self, files: Files, sample: Sample, record: int) -> dict[str, Any]:
        present = frozenset(part[0] for part in sample.parts)
        image = next((name for name in self.names if name in present), "")
        decoded = present if self.extensions is None else self.extensions
        if image.rpartition(".")[2] in EXTENSIONS:
            decoded -= {image}
        return Decoder(decoded, self.loaders, self.turnstile).element(files, sample, record)
