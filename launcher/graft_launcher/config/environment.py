"""What the launcher takes from its environment, where variables are also set for other programs."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from graft_launcher.config.network import is_ip_address

KEY_FIELDS = ("api_key", "admin_key")
# Those that change what is served, or to whom, and stand for no flag.
OTHER_VARIABLES = (
    "HF_API_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "HF_TOKEN",
    "HF_ENDPOINT",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_OFFLINE",
    "LORAX_USE_GLOBAL_HF_TOKEN",
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "R2_ACCOUNT_ID",
    "S3_ENDPOINT_URL",
    "PREDIBASE_GATEWAY_ENDPOINT",
    "PREDIBASE_MODEL_BUCKET",
    "PREDIBASE_MODEL_FOLDER",
    "REQUEST_LOGGER_URL",
    "ROPE_SCALING",
    "ROPE_FACTOR",
    "LOG_LEVEL",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
)


def read_flag_variables(values: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """The flags that come from the environment. `values` are Typer's, and `given` are on the command line."""
    taken = {field: values[field] for field in values if field not in given and os.environ.get(field.upper())}
    for field in KEY_FIELDS:
        if field in taken:  # Typer splits at spaces, which would make a key of each word of a passphrase.
            taken[field] = os.environ[field.upper()].strip().split("\n")
    # Typer takes an empty variable for an absent one. This one is a secret that failed to arrive.
    if "api_key" not in given and os.environ.get("API_KEY") == "":
        taken["api_key"] = [""]
    # Containers and shells set HOSTNAME to the machine's own name.
    hostname = taken.get("hostname", "")
    if not is_ip_address(hostname) and hostname.lower() != "localhost":
        taken.pop("hostname", None)
    return taken


def variables_in_effect(fields: Collection[str]) -> list[str]:
    return [*(field.upper() for field in fields), *filter(os.environ.get, OTHER_VARIABLES)]
