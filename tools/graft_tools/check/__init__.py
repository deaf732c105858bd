"""`graft check`: what serving would make of an adapter, without a server."""
