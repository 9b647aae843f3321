"""The roles that users see, and the finer parts that the advice tells apart."""

from enum import IntEnum

import numpy as np

from gpudebug.analysis.roles.frames import Phase

ROLES = ("parameters", "gradients", "optimizer", "activations", "other")


class Part(IntEnum):
    """What a block is for."""

    OTHER = 0
    PARAMETER = 1
    FROZEN = 2  # a parameter that gets no gradient
    BUFFER = 3
    GRADIENT = 4
    STATE = 5  # of an optimizer
    ACTIVATION = 6
    BACKWARD = 7  # a temporary of the backward pass, such as an activation's gradient
    SUMMAND = 8  # one with the size of a weight and of no activation: it is added to a gradient
    STEP = 9  # a temporary of the optimizer's step


WEIGHTS = (Part.PARAMETER, Part.FROZEN, Part.BUFFER)
_ROLES = dict.fromkeys(WEIGHTS, "parameters") | {
    Part.GRADIENT: "gradients",
    Part.STATE: "optimizer",
    Part.ACTIVATION: "activations",
    Part.BACKWARD: "activations",
}
ROLE_OF_PART = np.array([ROLES.index(_ROLES.get(part, "other")) for part in Part], np.int8)

# What a block is, if nothing but its stack is known.
_PARTS = {
    Phase.BUILDING: Part.PARAMETER,
    Phase.FORWARD: Part.ACTIVATION,
    Phase.BACKWARD: Part.BACKWARD,
    Phase.STEP: Part.STEP,
    Phase.NEW_STATE: Part.STATE,
}
PART_OF_PHASE = np.array([_PARTS.get(phase, Part.OTHER) for phase in Phase], np.int8)
