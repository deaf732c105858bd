"""From an encoder's token states to one embedding, as sentence-transformers' files state it."""
