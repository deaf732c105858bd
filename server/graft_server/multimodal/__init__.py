"""From image files to what the decoder takes: the processor, the vision tower and the encoder cache."""
