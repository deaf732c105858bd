"""The Triton back end's speed on one GPU, with random weights. It needs no server and no network."""
