"""What the tests share: a real server, tiny checkpoints, and mocks of outside services."""
