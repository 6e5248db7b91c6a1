"""The steps that programs are made of. Each adds a few lines to a Draft, and returns its main result if it has one."""

from tests.fuzz.steps import arithmetic, decoding, effects, experts, gemms, heads, quantised, streams, views
from tests.fuzz.steps.parts import WEIGHTS

__all__ = ["WEIGHTS", "arithmetic", "decoding", "effects", "experts", "gemms", "heads", "quantised", "streams", "views"]
