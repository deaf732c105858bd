"""`python -m graft_server.text FOLDER OUTPUT` exports a tokenizer in a process of its own."""

import sys
from pathlib import Path

from graft_server.errors import RefusalError

# Tokenizers need no torch, whose import would take most of the time.
sys.modules["torch"] = None  # type: ignore[assignment]
from graft_server.text.export import export_tokenizer  # noqa: E402

try:
    export_tokenizer(Path(sys.argv[1]), Path(sys.argv[2]), None, trust_remote_code=False)
except RefusalError as error:
    print(error)
    sys.exit(1)
