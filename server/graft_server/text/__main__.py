"""`python -m graft_server.text FOLDER OUTPUT` exports a tokenizer in a process of its own.

Its options come on the standard input.
"""

import sys
from pathlib import Path

from graft_common.errors import RefusalError
from graft_server.text.options import ExportOptions

# Tokenizers need no torch, whose import would take most of the time.
sys.modules["torch"] = None  # type: ignore[assignment]
from graft_server.text.export import export_tokenizer  # noqa: E402

try:
    export_tokenizer(Path(sys.argv[1]), Path(sys.argv[2]), ExportOptions.from_json(sys.stdin.read()))
except RefusalError as error:
    print(error)
    sys.exit(1)
