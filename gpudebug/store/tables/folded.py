"""What stands in for the events that a long recording folded to stay within its disk bound.

A block is folded with both its events, so the events that remain are a true log of fewer blocks.
"""

from gpudebug.store.schema import Schema

# A row per pool that had anything folded. Its log is whole from event `seq` on, which comes after
# `time_ns`. Before that, time is cut into stretches, and all blocks from `large_bytes` up are kept.
FOLDS = Schema(
    "folds",
    pool_id="int64",
    seq="int64",
    time_ns="int64",
    stretch_ns="int64",
    large_bytes="int64",
    most_events="int64",  # that the log held at any time
    work_bytes="int64",  # the most memory that a fold took from the process
)

# The folded blocks and failures of each stack. `lifetime_ns` is the sum over the short-lived ones.
FOLDED_TOTALS = Schema(
    "folded_totals",
    pool_id="int64",
    stack_id="int64",
    allocations="int64",
    total_bytes="int64",
    short_lived="int64",
    short_lived_bytes="int64",
    lifetime_ns="int64",
    failures="int64",
)

# A run of allocations that were folded just before event `seq`, from a stack that also has some
# that were kept. The runs tell how far a loop had got at each kept allocation.
FOLDED_RUNS = Schema(
    "folded_runs", seq="int64", pool_id="int64", stack_id="int64", allocations="int64"
)

# The true live bytes of a pool's whole memory space, less those at the recording's start, in the
# stretch that begins at `time_ns`. A stretch without events has no row.
FOLDED_LEVELS = Schema(
    "folded_levels",
    pool_id="int64",
    time_ns="int64",
    high_bytes="int64",
    low_bytes="int64",
    end_bytes="int64",
)
