"""The kinds of file that a shard may be. A new one subclasses `Decoder`, and is listed here."""

from __future__ import annotations

from pathlib import PurePosixPath

from replica.data.shards.formats.arrays import NpyDecoder, NpzDecoder
from replica.data.shards.formats.columnar import ArrowDecoder, ParquetDecoder
from replica.data.shards.formats.csv_files import COMPRESSIONS, CsvDecoder
from replica.data.shards.formats.decoder import Decoder

DECODERS: dict[str, type[Decoder]] = {
    "Parquet": ParquetDecoder,
    "Arrow": ArrowDecoder,
    "CSV": CsvDecoder,
    ".npy": NpyDecoder,
    ".npz": NpzDecoder,
}


def format_by_name(path: PurePosixPath) -> str | None:
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return next((k for k, x in DECODERS.items() if path.suffix.lower() in x.suffixes), None)


def format_by_content(head: bytes) -> str | None:
    return next((name for name, x in DECODERS.items() if head.startswith(x.magic)), None)
