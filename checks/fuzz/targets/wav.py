"""WAV. Where Python's `wave` reads whole samples of the same width, they must be ours."""

import io
import struct
import wave

from stoker.formats.loading.wav import decode_wav

WORDS = [b"RIFF", b"RIFX", b"RF64", b"fmt ", b"data", b"ds64", b"\xfe\xff", b"\xff\xff\xff\xff", b"\0\xf0\xff\x7f"]


def seeds():
    for magic, order in ((b"RIFF", "<"), (b"RIFX", ">"), (b"RF64", "<")):
        for codec, channels, width in ((1, 1, 1), (1, 2, 2), (1, 2, 3), (3, 1, 4), (0xFFFE, 1, 6)):
            form = struct.pack(f"{order}HHIIHH", codec, channels, 8, 8 * channels * width, channels * width, 8 * width)
            form += struct.pack(f"{order}8xI12x", 1) * (codec == 0xFFFE)
            chunks = [(b"ds64", struct.pack("<QQ", 99, 24))] * (magic == b"RF64")
            chunks += [(b"fmt ", form), (b"data", bytes(range(24)))]
            body = b"WAVE" + b"".join(name + struct.pack(f"{order}I", len(part)) + part for name, part in chunks)
            yield magic + struct.pack(f"{order}I", len(body)) + body


def run(data):
    sound = decode_wav(data, "x.wav")
    audio = sound["audio"]
    try:
        with wave.open(io.BytesIO(data)) as file:
            form, samples = file.getparams(), file.readframes(len(data))
    except (wave.Error, EOFError, RuntimeError):
        return
    assert (sound["sample_rate"], audio.shape[1:] or (1,)) == (form.framerate, (form.nchannels,))
    if form.sampwidth == audio.itemsize and b"ds64" not in data:
        whole = len(samples) - len(samples) % (form.sampwidth * form.nchannels)  # `wave` gives part of a frame too.
        assert audio.tobytes().startswith(samples[:whole])
