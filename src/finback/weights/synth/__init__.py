"""Models with seeded random weights, in the layout and formats of the published files.

The bytes depend only on the preset, the mix, the routing and the seed, on any machine. The golden
logits of the tests were computed from those bytes, so they must never change.
"""

from finback.weights.synth.mixes import MIXES
from finback.weights.synth.presets import PRESETS, Preset
from finback.weights.synth.writer import write_synthetic

__all__ = ["MIXES", "PRESETS", "Preset", "write_synthetic"]
