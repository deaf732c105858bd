"""The commands that the launcher hands over to this program."""

import sys
from importlib import import_module

# Only the one that is wanted is imported, since some take a second.
COMMANDS = {"batch": "batch.command", "bench": "bench.command", "key": "key"}

if module := COMMANDS.get("".join(sys.argv[1:2])):
    import_module(f"graft_tools.{module}").app(sys.argv[2:], prog_name=f"graft {sys.argv[1]}")
else:
    import_module("graft_tools.cli").main()
