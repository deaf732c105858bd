"""For `make run`: passes the server's stdout through, and once it is ready prints requests to try."""

import json
import re
import shlex
import signal
import sys
from pathlib import Path
from urllib.parse import urlencode

PROMPT = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
ADAPTERS = Path(__file__).resolve().parent / "adapters"


def curl_line(url: str, adapter: Path | None) -> str:
    parameters: dict[str, object] = {"max_new_tokens": 40}
    if adapter:
        parameters |= {"adapter_id": str(adapter), "adapter_source": "local"}
    body = json.dumps({"inputs": PROMPT, "parameters": parameters})
    return shlex.join(["curl", f"{url}/generate", "-H", "Content-Type: application/json", "-d", body])


def main() -> None:
    # Ctrl-C is for the server, whose exit ends the input.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for line in sys.stdin:
        print(line, end="")
        if ready := re.search(r'ready at (http://[^\s"]+)', line):
            print(f"\nThe base model:\n{curl_line(ready[1], None)}")
            adapters = [config.parent for config in sorted(ADAPTERS.glob("*/adapter_config.json"))]
            for adapter in adapters:
                print(f"\nThe {adapter.name} adapter:\n{curl_line(ready[1], adapter)}")
            columns = urlencode({"adapter": ["", *adapters]}, doseq=True, safe="/")
            print(f"\nAll of them side by side:\n{ready[1]}/playground?{columns}")
            print("\nCtrl-C stops the server.", flush=True)


if __name__ == "__main__":
    main()
