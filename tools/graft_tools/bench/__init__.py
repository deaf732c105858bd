"""`graft bench`: puts a load on any running server, and reports its speed."""
