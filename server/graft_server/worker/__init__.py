"""One rank's model and the runner that steps it, free of gRPC."""
