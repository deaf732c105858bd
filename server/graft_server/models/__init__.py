"""Model families as data, and the decoder and encoder that run them."""
