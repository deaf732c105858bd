"""Where adapters come from: the Hub, S3, a folder, Predibase, or node 0's store."""
