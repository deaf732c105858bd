"""The messages that pass between Graft's processes, generated from the .proto files here."""
