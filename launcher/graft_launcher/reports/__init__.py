"""What the launcher prints in place of serving."""
