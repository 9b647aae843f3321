"""What the watcher of a training run recorded, step by step."""

from gpudebug.store.schema import Schema

VITALS_GROUP = "Training"  # of the vitals `loss` and `gradient_norm`
REPRODUCED, TRACED = "reproduced", "traced"

# A row for each step and series. A long run keeps, of each stretch of steps, every spike and each
# series' highest value, at the step that had it. So series need not share their steps.
#
# A loss is the sum of what `backward()` was called on. A layer's output is the first floating-point
# tensor that it returns, and of several calls the largest. A name that two models share starts with
# its model's. A turn that `continue` ends after a bad loss is a skipped step, unless the loop
# accumulates gradients.
STEPS = Schema(
    "steps",
    step="int64",
    name="str",  # of a module or a parameter; "loss", and "loss#2" for a step's second update
    kind="str",  # "loss", "output", "gradient" or "weight"
    value="float64",  # the loss, or the L2 norm; NaN or inf if the tensor held one
    rms="float64",
    abs_max="float64",  # NaN where not measured: on a GPU, all but outputs and float16 tensors
    skipped="bool",  # the step made no update
    time_ns="int64",
    worker="str",  # "rank 0" in a distributed run
)

# The first NaN or inf that did harm. A later row replaces an earlier one. In the backward phase,
# `name` is the parameter nearest to the loss with a bad gradient. A running statistic that was
# spoiled between two steps, as by an evaluation, counts for the step after.
BAD_STEPS = Schema(
    "bad_steps",
    step="int64",
    kind="str",  # "NaN" or "inf"
    phase="str",  # "batch", "forward", "backward" or "update"
    name="str",  # as in STEPS, or a key of the batch
    headline="str",
    detail="str",  # lines
    # REPRODUCED; TRACED, if the tensor tracer saw the step itself; "", if none was due; or why not
    rerun="str",
    filename="str",
    lineno="int64",
    time_ns="int64",
)

# The batch and the random state of that step.
KEPT = Schema(
    "bad_step_values",
    group="str",  # "batch" or "random_state"
    name="str",
    dtype="str",  # or "json"
    shape="str",
    blob="str",
)

# Early warnings and notes. A later row replaces an earlier one of the same topic, and one
# without a headline withdraws it.
ALERTS = Schema(
    "training_alerts",
    # "explosion", "near_limit", "no_gradient" or "lost_update"; or the notes "scaler_overflow",
    # "harmless" and "summary"
    topic="str",
    is_warning="bool",
    step="Int64",
    name="str",  # as in STEPS
    headline="str",
    detail="str",
    advice="str",
    filename="str",
    lineno="int64",
)
