"""Merging chunks beside a plain copy, listing a large folder, and the panel on a 1 GiB tensor."""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import gpudebug
from benchmarks.harness import best_seconds, print_row
from gpudebug.formats.dumps import DumpDataBuilder, encode_header
from gpudebug.units import format_bytes, parse_bytes
from gpudebug.widgets.tensor_inspector import TensorInspector


def merge(data, chunk_bytes, path=None, shuffled=False):
    starts = list(range(0, len(data), chunk_bytes))
    if shuffled:
        random.Random(0).shuffle(starts)
    builder = DumpDataBuilder("op", path)
    for start in starts:
        builder.add(data[start : start + chunk_bytes], offset=start if shuffled else None)
    builder.add(b"", last=True)
    if path:
        path.unlink()


def write_plainly(data, path):
    path.write_bytes(data)
    path.unlink()


def dump_of(nbytes):
    header = encode_header("op", outputs=[("uint8", [nbytes])])
    data = np.ones(len(header) + nbytes, np.uint8)
    data[: len(header)] = np.frombuffer(header, np.uint8)
    return data


def merging(folder, nbytes):
    data = dump_of(nbytes)
    for chunk_bytes, shuffled in ((256 << 10, False), (4 << 20, False), (4 << 20, True)):
        chunks = f"{format_bytes(chunk_bytes)} chunks{', shuffled' if shuffled else ''}"
        for where, path, peer_name, peer in (
            ("in memory", None, "ndarray.copy", data.copy),
            (
                "on disk",
                folder / "op",
                "one write",
                partial(write_plainly, data.data, folder / "a"),
            ),
        ):
            ours = partial(merge, data.data, chunk_bytes, path, shuffled)
            speeds = [nbytes / seconds / 1e9 for seconds in best_seconds(ours, peer)]
            what = f"Merging {format_bytes(nbytes)} {where}, {chunks}"
            print_row(what, speeds[0], peer_name, speeds[1], "GB/s", at_least=0.7)


def beyond_4_gib(folder):
    nbytes, chunk = (4 << 30) + (8 << 20), np.zeros(8 << 20, np.uint8)
    for path in (None, folder / "large"):
        builder = DumpDataBuilder("op", path)
        builder.add(encode_header("op", outputs=[("uint8", [nbytes])]))
        for number in range(nbytes // len(chunk)):
            chunk[-1] = number % 251
            builder.add(chunk)
        ends = builder.add(b"", last=True).outputs[0][len(chunk) - 1 :: len(chunk)]
        assert np.array_equal(ends, np.arange(nbytes // len(chunk)) % 251)
        print(f"Merged {nbytes:,} bytes {'on disk' if path else 'in memory'}, and they check out")


def listing(folder, count):
    values = np.arange(1024, dtype=np.float32)
    for number in range(count):
        step = folder / "rank_0" / "Net" / "0" / str(number // 1000)
        step.mkdir(parents=True, exist_ok=True)
        operator = f"Add.Default_Add-op{number % 1000 // 2}.0.0.{1_700_000_000_000_000 + number}"
        np.save(step / f"{operator}.{['input', 'output'][number % 2]}.0.ND.Float32.npy", values)
    listed, measured, peer = best_seconds(
        lambda: gpudebug.load(folder),
        lambda: gpudebug.load(folder).tensors,
        lambda: [np.load(path) for path in folder.rglob("*.npy")],
        rounds=2,
    )
    print_row(f"Listing {count:,} files", listed, "numpy.load of each", peer, "s")
    print_row("The same with all statistics", measured, "numpy.load of each", peer, "s")


def inspecting(folder, nbytes):
    for dtype in ("float32", "float16"):
        block = np.random.default_rng(0).standard_normal((16, 16384)).astype(dtype)
        np.save(folder / "large.npy", np.tile(block, (nbytes // block.nbytes, 1)))
        rec, inspector = gpudebug.load(folder / "large.npy"), TensorInspector()
        bits = rec.tensor(0).view(f"u{block.itemsize}")
        show = partial(inspector.show, rec._trace, 0)
        ours, peer = best_seconds(show, bits.max, rounds=3)
        what = f"The panel's pictures of {format_bytes(nbytes)} of {dtype}"
        print_row(what, ours, "one max() over its bytes", peer, "s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=parse_bytes, default="1GiB")
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--beyond-4gib", action="store_true", help="also merge a 4.01 GiB tensor")
    arguments = parser.parse_args()
    parts = [
        partial(merging, nbytes=arguments.size),
        partial(listing, count=arguments.files),
        partial(inspecting, nbytes=arguments.size),
    ]
    if arguments.beyond_4gib:
        parts.append(beyond_4_gib)
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))


if __name__ == "__main__":
    main()
