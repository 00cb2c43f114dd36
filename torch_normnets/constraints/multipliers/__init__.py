"""Rules that move a multiplier, each a pure function of its state."""
