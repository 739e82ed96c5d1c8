"""OFF, PLY and OBJ. Faces must index vertices, and a number must be the one that Python reads."""

import numpy as np
from mesh_kit import POLYGONS, PYRAMID, binary_off, obj, off, plain_ply, ply

from checks.fuzz.kit import tight
from stoker import _native
from stoker.formats.meshes.obj import parse_obj
from stoker.formats.meshes.off import parse_off
from stoker.formats.meshes.ply import parse_ply

WORDS = b"""OFF BINARY STCN4n ply element property list vertex face tristrips vertex_indices texcoord end_header uchar
short uint int64 uint64 float double red green blue alpha nx vt vn // -1 1e308 1e39 nan inf 1.#INF 2147483647""".split()


def _tightly(read):
    return lambda data, *others: read(tight(data), *others)


_native.read_tables, _native.read_obj = _tightly(_native.read_tables), _tightly(_native.read_obj)


def _number(data, name):
    (found, *others), *_ = parse_obj(b"v " + data + b" 0 0\n", name)["vertices"].tolist()
    if len(data.split()) == 1 and not set(data) & set(b"#\\(\x1a\0"):
        assert repr([found, *others]) == repr([float(data.replace(b",", b".")), 0.0, 0.0])


READERS = [parse_off, parse_ply, parse_obj, _number]


def seeds():
    coloured = [[*vertex, 0, 0, 1, 255, 0, 0, 255, 0.5, 0.5] for vertex in PYRAMID]
    offs = [off(), off(coloured, keyword="STCNOFF"), "4nOFF 2 3 1 1\n0 0 1\n1 0 1\n0 1 2\n3 0 1 2 .5 .5 .5\n0 1\n"]
    yield from (b"\0" + text.encode() for text in offs)
    yield from (b"\0" + data for data in (binary_off(), binary_off(color=(1, 0, 0)), binary_off(order="<", color=None)))
    vertex = ["float x", "float y", "double z", "uchar red", "uchar green", "uchar blue", "short other"]
    face = ["list uchar int vertex_indices", "list uchar float texcoord", "ushort flags"]
    elements = {
        "vertex": (vertex, [[*row, 1, 2, 3, -4] for row in PYRAMID]),
        "face": (face, [[polygon, [0.5] * 2 * len(polygon), 1] for polygon in POLYGONS[:2]]),
        "tristrips": (["list int int vertex_indices"], [[[0, 1, 2, 3, -1, 1, 2, 4]]]),
    }
    for form in ("ascii", "binary_little_endian", "binary_big_endian"):
        yield from (b"\1" + plain_ply(form=form), b"\1" + ply(elements, form))
    yield b"\2" + obj().encode()
    yield b"\2v 0 0 0 1 0 0\r\nv 1 0 \\\n0\nv 0 1 0 1\nvt .5 1\nvn 0 0 1\ng a # b\nf 1/1/1 2//1 -1/1\n"
    yield from (b"\3" + word for word in (b"-1.25e-7", b"9007199254740993", b"+.5", b"0,5", b"123456789.123456789"))


def run(data):
    if mesh := READERS[sum(data[:1]) % len(READERS)](data[1:], "mesh"):
        faces = mesh["faces"]
        assert faces.shape[1:] == (3,)
        assert not faces.size or 0 <= faces.min() <= faces.max() < len(mesh["vertices"])
        for key, values in mesh.items():
            if isinstance(values, np.ndarray):
                assert len(values) == len(faces if key.startswith(("face", "corner")) else mesh["vertices"]), key
