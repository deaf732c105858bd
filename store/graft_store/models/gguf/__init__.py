"""A GGUF file as a base model: it gets a folder with the files that transformers would have."""
