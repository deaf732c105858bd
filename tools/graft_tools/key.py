"""`graft key`: makes a tenant's key, of which the tenants' file gets only the hash."""

import hashlib
import json
import re
import secrets
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from graft_common.errors import RefusalError
from graft_common.files import read_text
from graft_tools.atomic_write import replace_text

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def key(
    tenant: Annotated[str, typer.Argument(help="It is added to the file if it is new.")],
    tenants: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The file. Without it, the entry is printed.")
    ] = None,
    metrics_only: Annotated[
        bool, typer.Option("--metrics-only", help="A new tenant only reads /metrics.")
    ] = False,
) -> None:
    """Print a new key for a tenant. The key is shown this once, and stored nowhere."""
    new_key = f"graft-{secrets.token_urlsafe(32)}"
    try:
        listing = _read(tenants) if tenants and tenants.exists() else {}
        _add(listing, tenant, f"sha256:{hashlib.sha256(new_key.encode()).hexdigest()}", metrics_only)
        text = json.dumps(listing, indent=2, ensure_ascii=False) + "\n"
        if tenants:
            replace_text(tenants, text)
    except (RefusalError, OSError) as error:
        sys.exit(f"No key was made: {error}")
    print(
        f"The key's hash is in {tenants}." if tenants else f"For the tenants' file:\n{text}", file=sys.stderr
    )
    print(new_key)


def _read(file: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a name stands twice")
        return dict(pairs)

    try:
        listing = json.loads(read_text(file), object_pairs_hook=without_repeats)
    except ValueError as error:
        raise RefusalError(f"{file} is not valid JSON ({error}). Mend it first.") from None
    if not isinstance(listing, dict):
        raise RefusalError(f"{file} must be a JSON object with an entry for each tenant.")
    return listing


def _add(listing: dict[str, Any], tenant: str, key_hash: str, metrics_only: bool) -> None:
    if not re.fullmatch(r"(?!anonymous$|api-key-|admin-key-)[\w.-]{1,64}", tenant, re.ASCII):
        raise RefusalError(
            "a tenant's name has up to 64 letters, digits, dots, dashes or underscores, and is not "
            "anonymous, api-key-N or admin-key-N."
        )
    new = {"keys": [], "metrics_only": True} if metrics_only else {"keys": [], "adapters": []}
    match listing.setdefault(tenant, new):
        case {"keys": list(keys)} as entry if entry.get("metrics_only") or not metrics_only:
            keys.append(key_hash)
        case {"keys": list()}:
            raise RefusalError(f"{tenant}'s keys may run the model. Give the metrics key a name of its own.")
        case _:
            raise RefusalError(f"{tenant}'s entry has no list of keys. Mend it first.")
