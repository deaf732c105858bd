class LaunchError(Exception):
    """The server cannot start or go on. The message is for its operator, and names the way out."""
