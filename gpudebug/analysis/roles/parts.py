"""The roles that users see, and the finer parts that the advice tells apart."""

from enum import IntEnum

import numpy as np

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
    BACKWARD = 7  # a temporary of the backward pass
    STEP = 8  # a temporary of the optimizer's step


WEIGHTS = (Part.PARAMETER, Part.FROZEN, Part.BUFFER)
_ROLES = dict.fromkeys(WEIGHTS, "parameters") | {
    Part.GRADIENT: "gradients",
    Part.STATE: "optimizer",
    Part.ACTIVATION: "activations",
}
ROLE_OF_PART = np.array([ROLES.index(_ROLES.get(part, "other")) for part in Part], np.int8)
