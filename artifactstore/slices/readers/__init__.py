"""The table of readers, one for each file format."""

from artifactstore.slices.readers.arrays import read_bin, read_npy
from artifactstore.slices.readers.base import Reader
from artifactstore.slices.readers.delimited import read_delimited
from artifactstore.slices.readers.json_rows import read_json, read_jsonl
from artifactstore.slices.readers.parquet import read_parquet
from artifactstore.slices.readers.pgn import read_pgn
from artifactstore.slices.readers.plain_text import read_text

READERS = {
    "jsonl": Reader(read_jsonl, (".jsonl", ".ndjson"), ("encoding",)),
    "json": Reader(read_json, (".json",), ("encoding",)),
    "csv": Reader(read_delimited, (".csv",), ("encoding", "quoting"), typed=False),
    "tsv": Reader(read_delimited, (".tsv", ".tab"), ("encoding", "quoting"), typed=False),
    "parquet": Reader(read_parquet, (".parquet", ".pq"), unit="row"),
    "text": Reader(read_text, (".txt", ".text", ".md", ".raw"), ("encoding", "unit")),
    "pgn": Reader(read_pgn, (".pgn",), ("encoding", "damaged"), typed=False, filters=True),
    "npy": Reader(read_npy, (".npy",), ("offsets", "block"), unit="row"),
    "bin": Reader(read_bin, (".bin",), ("dtype", "offsets", "block"), unit="row"),
}
