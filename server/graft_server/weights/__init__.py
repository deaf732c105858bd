"""Where a model's weights are in its files, and how a rank reads its share."""
