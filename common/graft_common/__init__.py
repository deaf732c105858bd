"""What several of Graft's processes share. Imports none of its other packages."""
