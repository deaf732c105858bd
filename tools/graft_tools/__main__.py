"""`graft bench` and `graft check`, which the launcher hands over to this program."""

import sys

from graft_tools.bench.command import app as bench
from graft_tools.cli import main

if sys.argv[1:2] == ["bench"]:
    bench(sys.argv[2:], prog_name="graft bench")
else:
    main()
