"""Small PyTorch memory snapshots written out by hand."""

MIB = 1 << 20
GIB = 1 << 30


def frames(line, filename="/home/me/train.py"):
    """Innermost first, with the C++ and library frames that real ones have."""
    return [
        {"filename": "??", "line": 0, "name": "torch::unwind::unwind()"},
        {"filename": "CUDACachingAllocator.cpp", "line": 1400, "name": "malloc"},
        {"filename": "/env/site-packages/torch/nn/linear.py", "line": 125, "name": "forward"},
        {"filename": filename, "line": line, "name": "step"},
        {"filename": "<frozen runpy>", "line": 88, "name": "_run_code"},
    ]


def entry(action, address, size, line=None, **more):
    place = {"device_free" if action == "oom" else "addr": address}
    return {
        "action": action,
        "size": size,
        "stream": 0,
        "frames": frames(line) if line else [],
        **place,
        **more,
    }


def segment(address, *blocks, **more):
    """A block is (size, requested size, line); with only a size, it is free."""
    rows = [
        {"size": block, "requested_size": 0, "state": "inactive", "frames": []}
        if isinstance(block, int)
        else {
            "size": block[0],
            "requested_size": block[1],
            "state": "active_allocated",
            "frames": frames(block[2]) if block[2] else [],
        }
        for block in blocks
    ]
    total = sum(row["size"] for row in rows)
    return {
        "device": 0,
        "address": address,
        "total_size": total,
        "stream": 0,
        "blocks": rows,
        **more,
    }


def fragmented():
    """Line 31 pins a 10 GiB segment, so that line 40 cannot have as much again."""
    base, small = 1 << 40, 1 << 30
    history = [
        entry("segment_alloc", base, 10 * GIB),
        entry("alloc", base, 10 * GIB, 20),
        entry("free_requested", base, 10 * GIB),
        entry("free_completed", base, 10 * GIB),
        entry("alloc", base, 400 * MIB, 31),
        entry("oom", 2 * GIB, 10 * GIB, 40),
    ]
    segments = [
        segment(small, (512, 100, 5), 1024, (1024, 1000, None), 2 * MIB - 2560),
        segment(base, (400 * MIB, 400 * MIB, 31), 10 * GIB - 400 * MIB),
    ]
    timed = [each | {"time_us": 1_700_000_000_000_000 + 10 * i} for i, each in enumerate(history)]
    return {"segments": segments, "device_traces": [timed]}
