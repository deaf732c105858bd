"""The heads other than the LM head: from hidden states to an embedding, or to classes' logits."""
