"""The gain of a layer: the most that it can stretch an input."""
