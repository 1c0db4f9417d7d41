"""Any bytes come back exactly, through artstore and through a decoder that knows only docs/reference/format.md."""

import hashlib
import json
import random
import struct
import zlib

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from safetensors import deserialize

from artifactstore.space import pack as packing
from artifactstore.store.blobs import open_blob
from artifactstore.store.packed import BLOCK_BYTES
from artifactstore.store.weight_codec import decode_block, encode_block
from manifests.errors import IntegrityError
from tests.support.packing import WEIGHTS, add_run, bases_of, packed_path, safetensors, tensors_at, weights_of
from tests.support.stored import add_files, contents, read_tree

BITS = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"],
    16: ["I16", "U16", "F16", "BF16"],
    32: ["I32", "U32", "F32"],
    64: ["C64", "F64", "I64", "U64"],
}


def as_documented(root, digest):
    digits = digest.removeprefix("sha256:")
    if (plain := root / "blobs" / digits[:2] / digits).exists():
        return plain.read_bytes()
    file = (root / "packed" / digits).read_bytes()
    length, crc, magic = struct.unpack("<II8s", file[-16:])
    assert (magic, zlib.crc32(file[-16 - length : -16])) == (b"artpack\n", crc)
    footer = json.loads(file[-16 - length : -16])
    index = file[footer["index_at"] :][: 32 * footer["blocks"]]
    assert (footer["format"], footer["blob"], zlib.crc32(index)) == (1, digest, footer["index_crc"])
    bases, blob, frame_start = [as_documented(root, base) for base in footer["bases"]], bytearray(), 0
    for end, frame_end, base_at, base, width in struct.iter_unpack("<QQQII", index):
        data = bytearray(zstandard.decompress(file[frame_start:frame_end]))
        assert len(data) == end - len(blob) <= 2**20
        blob += block_as_documented(data, width, bases[base - 1][base_at:] if base else None)
        frame_start = frame_end
    assert (len(blob), hashlib.sha256(blob).hexdigest()) == (footer["size"], digits)
    return bytes(blob)


def block_as_documented(data, width, base):
    def order(x):
        return x ^ (2 ** (w - 1) - 1) if x >> (w - 1) else x

    n, w = len(data) // width, 8 * width
    for i in range(n // 2) if base is not None and n % 2 == 0 else ():
        p, q = data[i], data[n // 2 + i]
        data[i], data[n // 2 + i] = (p & 15) | (q & 15) << 4, p >> 4 | (q & 240)
    block = bytearray()
    for i in range(n):
        z = int.from_bytes(data[i::n], "little")
        if base is None:
            result = z >> 1 | (z & 1) << (w - 1)
        else:
            b, d = int.from_bytes(base[i * width : (i + 1) * width], "little"), -(z + 1) // 2 if z % 2 else z // 2
            result = order((order(b) + d) % 2**w)
        block += result.to_bytes(width, "little")
    return block


@pytest.fixture
def whatever_it_saves(monkeypatch):
    """Random bits do not compress, and would be left plain."""
    monkeypatch.setattr(packing, "WORTHWHILE", 1000)


def awkward_bits(chance, bits, elements):
    """Half are random. The rest have every sign, an exponent of all ones or none, and few other bits: NaN, −0, …"""
    if bits < 8:
        return chance.randbytes(elements * bits // 8)
    edges = [
        0,
        1,
        2,
        2 ** (bits - 1) - 1,
        *(2 ** (bits - 1) - 2**low + tail for low in range(bits - 1) for tail in (0, 1)),
    ]
    values = (
        chance.getrandbits(bits) if chance.random() < 0.5 else chance.choice(edges) | chance.getrandbits(1) << bits - 1
        for _ in range(elements)
    )
    return b"".join(value.to_bytes(bits // 8, "little") for value in values)


def test_awkward_bits_of_every_dtype_come_back_alone_and_against_a_parent(store, whatever_it_saves):
    chance, shapes = random.Random(0), {"even": (50, 12), "odd": (3, 101), "scalar": (), "empty": (0, 4)}
    first, second = {}, {}
    for bits, dtype in ((bits, dtype) for bits, dtypes in BITS.items() for dtype in dtypes):
        for name, shape in shapes.items():
            if (elements := int(np.prod(shape))) * bits % 8 == 0:
                old, new = (awkward_bits(chance, bits, elements) for _ in range(2))
                cut = len(old) // 32 * 8
                first[f"{name}_{dtype}"], second[f"{name}_{dtype}"] = (
                    (dtype, shape, old),
                    (dtype, shape, new[:cut] + old[cut:]),
                )
    files = [safetensors(first), safetensors(second)]
    assert len(deserialize(files[0])) == len(first)  # the library knows each dtype, with these sizes
    parent, child = (add_files(store, {WEIGHTS: file}, name="bits", kind="files") for file in files)

    store.pack()

    assert (bases_of(store, parent), bases_of(store, child)) == ((), (weights_of(parent),))
    assert packed_path(store, child).stat().st_size < 0.7 * packed_path(store, parent).stat().st_size
    for artifact, file in zip((parent, child), files, strict=True):
        assert contents(artifact)[WEIGHTS] == as_documented(store.root, weights_of(artifact)) == file


@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 40), st.booleans(), st.data())
def test_any_block_comes_back_against_any_base(width, elements, has_base, data):
    some_bytes = st.binary(min_size=width * elements, max_size=width * elements)
    block, base = data.draw(some_bytes), data.draw(some_bytes) if has_base else None

    frame = encode_block(block, width, base)

    assert decode_block(frame, len(block), width, base) == block
    assert block_as_documented(bytearray(zstandard.decompress(frame)), width, base) == block


def with_header(header, data=bytes(64)):
    return len(header).to_bytes(8, "little") + header + data


def one_tensor(dtype="F32", shape=(16,), offsets=(0, 64)):
    return with_header(json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}).encode())


SOUND = safetensors(tensors_at(0, 256))
ODD_FILES = {
    "an odd header, so no tensor is aligned": safetensors(tensors_at(0, 256), padding=b" " * (1 + len(SOUND) % 2)),
    "a padded header": safetensors(tensors_at(0, 256), padding=b" " * 5000),
    "no tensors": safetensors({}),
    "only empty tensors": safetensors({"a": ("F32", (0,), b""), "b": ("BF16", (3, 0), b"")}),
    "names that are not ASCII": safetensors({"ω.\n": ("F16", (2,), b"abcd"), "": ("U8", (1,), b"e")}),
    "metadata": with_header(b'{"__metadata__":{"a":"b"},"w":{"dtype":"U8","shape":[64],"data_offsets":[0,64]}}'),
    "padding at the end": SOUND + bytes(7),
    "cut short": SOUND[:-3],
    "cut inside the header": SOUND[:20],
    "shorter than a length": b"abc",
    "a length beyond any file": b"\xff" * 64,
    "a header that is not JSON": with_header(b"{\xff\xfe"),
    "a header that is a list": with_header(b"[1, 2]"),
    "a header nested without end": with_header(b"[" * 5000),
    "an unknown dtype": one_tensor(dtype="F128", shape=(4,)),
    "a shape that does not fit": one_tensor(shape=(5,)),
    "a negative shape": one_tensor(shape=(-4, -4)),
    "a gap": one_tensor(offsets=(8, 64)),
    "negative offsets": one_tensor(offsets=(-8, 64)),
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
}


def test_odd_files_and_those_that_only_look_like_safetensors_come_back(store, whatever_it_saves):
    files = {f"{number}.safetensors": data for number, data in enumerate(ODD_FILES.values())} | {"empty.bin": b""}
    artifacts = [add_files(store, {path: data}, name="odd", kind="files") for path, data in files.items()]

    assert len(store.pack().files) == len(ODD_FILES)

    for artifact, (path, data) in zip(artifacts, files.items(), strict=True):
        assert read_tree(artifact.get(f"copy-{path}")) == {path: data}
        assert as_documented(store.root, artifact.entry(path).digest) == data


def test_a_packed_file_of_many_blocks_reads_like_a_plain_one_from_any_place(store):
    *_, last = add_run(store, 2, elements=BLOCK_BYTES * 3 // 4)
    data, chance = contents(last)[WEIGHTS], random.Random(0)
    store.pack()

    assert bases_of(store, last)
    with open_blob(store._volume, weights_of(last)) as stream:
        assert stream.seek(0, 2) == len(data)
        for _ in range(10):
            start, length = chance.randrange(len(data) + 100), chance.randrange(2 * BLOCK_BYTES)
            assert (stream.seek(start), stream.read(length)) == (start, data[start : start + length])
    assert contents(last)[WEIGHTS] == data


def test_no_change_to_a_packed_file_is_read_as_other_bytes_even_in_part(store):
    *_, last = add_run(store, 2, elements=512)
    data = contents(last)[WEIGHTS]
    store.pack()
    assert bases_of(store, last)
    file, refused = packed_path(store, last), 0
    sound = file.read_bytes()
    file.chmod(0o600)

    flipped = (sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :] for at in range(len(sound)))
    for harmed in (*flipped, *(sound[:cut] for cut in range(0, len(sound), 37)), sound + b"\n"):
        file.write_bytes(harmed)
        try:
            with open_blob(store._volume, weights_of(last)) as stream:
                assert stream.read() == data  # a frame has a few bits that mean nothing
        except IntegrityError:
            refused += 1
    assert refused > len(sound)
