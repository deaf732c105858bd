"""From tokens' hidden states to one embedding, as sentence-transformers' files state it."""
