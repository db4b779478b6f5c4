"""Unless ALLOCLAB_FULL_SIZE is set, the largest tests run small, which keeps CI under 20 minutes on slow cores."""

import os

FULL = bool(os.environ.get("ALLOCLAB_FULL_SIZE"))
FOUR_LAYERS = "model.config.num_hidden_layers=4"


def sized(small, full):
    return full if FULL else small
