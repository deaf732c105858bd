"""The base model's files, from the Hub, S3 or a folder."""
