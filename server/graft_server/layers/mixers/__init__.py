"""The parts of a layer that mix tokens. Each writes this rank's part of a sum over the ranks."""
