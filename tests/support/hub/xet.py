"""Xet's storage service: packs of chunks (xorbs), and the shards that say which chunks make each file."""

import struct
from itertools import accumulate

import pyarrow

from tests.support.hub.wire import RefusedError, Reply, as_json, ranged

RECORD = 48
CHUNK_HEADER = 8
PLAIN, LZ4, GROUPED_LZ4 = range(3)


def hash_text(raw):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", raw))


def split_chunks(xorb):
    view, chunks = memoryview(xorb), []
    while view and view[0] == 0:  # a footer starts with a letter
        end = CHUNK_HEADER + int.from_bytes(view[1:4], "little")
        chunks.append(view[:end])
        view = view[end:]
    return chunks


def unpack(chunk):
    scheme, size, stored = chunk[4], int.from_bytes(chunk[5:8], "little"), bytes(chunk[CHUNK_HEADER:])
    if scheme == PLAIN:
        return stored
    data = pyarrow.decompress(stored, size, codec="lz4", asbytes=True)
    if scheme == LZ4:
        return data
    content, start = bytearray(size), 0
    for group in range(4):
        length = len(range(group, size, 4))
        content[group::4] = data[start : start + length]
        start += length
    return bytes(content)


class XetStorage:
    def __init__(self, url):
        self.url = url
        self.xorbs = {}  # hash: its chunks, each with its header
        self._packed = {}  # hash: those chunks end to end
        self.files = {}  # hash: terms of (xorb, unpacked length, first chunk, end chunk)
        self.by_sha256 = {}  # as the uploader declared it, unchecked

    def put_xorb(self, request, xorb):
        self._packed[xorb], self.xorbs[xorb] = request.body, split_chunks(request.body)
        return as_json({"was_inserted": True})

    def put_shard(self, request):
        records = (request.body[start : start + RECORD] for start in range(RECORD, len(request.body), RECORD))
        while (head := next(records))[:32] != b"\xff" * 32:
            flags, count = struct.unpack_from("<II", head, 32)
            raw_terms = [next(records) for _ in range(count)]
            terms = [(hash_text(term[:32]), *struct.unpack_from("<III", term, 36)) for term in raw_terms]
            if any(xorb not in self.xorbs for xorb, *_ in terms):
                raise RefusedError(400, "The shard names a xorb that is not stored")
            for _ in range(count if flags & 1 << 31 else 0):
                next(records)
            if flags & 1 << 30:
                self.by_sha256[hash_text(next(records)[:32])] = hash_text(head[:32])
            self.files[hash_text(head[:32])] = terms
        return as_json({"result": 1})

    def reconstruction(self, request, file):
        first, _, last = request.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        first, last = int(first), int(last or 2**63)
        plan, position = {"offset_into_first_range": 0, "terms": [], "fetch_info": {}}, 0
        for xorb, length, start, end in self.files[file]:
            if position + length > first and position <= last:
                if not plan["terms"]:
                    plan["offset_into_first_range"] = first - position
                offsets = [0, *accumulate(map(len, self.xorbs[xorb]))]
                chunks, span = {"start": start, "end": end}, {"start": offsets[start], "end": offsets[end] - 1}
                plan["terms"].append({"hash": xorb, "unpacked_length": length, "range": chunks})
                fetch = {"range": chunks, "url": f"{self.url}/xorb/{xorb}", "url_range": span}
                plan["fetch_info"].setdefault(xorb, []).append(fetch)
            position += length
        return as_json(plan) if plan["terms"] else Reply(status=416)

    def get_xorb(self, request, xorb):
        return ranged(request, self._packed[xorb])

    def content(self, file):
        return b"".join(
            unpack(chunk) for xorb, _, start, end in self.files[file] for chunk in self.xorbs[xorb][start:end]
        )

    def corrupt(self, file):
        xorb, _, start, _ = self.files[file][0]
        content = flipped(unpack(self.xorbs[xorb][start]))
        size = len(content).to_bytes(3, "little")
        self.xorbs[xorb][start] = bytes([0, *size, PLAIN, *size]) + content
        self._packed[xorb] = b"".join(self.xorbs[xorb])


def flipped(content):
    """The same number of bytes, with the last one wrong."""
    return content[:-1] + bytes([content[-1] ^ 1])
