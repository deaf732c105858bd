"""What the sources across a network share: access checks, retries and downloads."""
