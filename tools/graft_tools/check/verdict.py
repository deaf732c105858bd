"""What was found out about one adapter. Its fields are those of the JSON output."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Verdict:
    id: str
    loads: bool
    digest: str | None = None
    refusal: str | None = None
    # On a single shard.
    memory_bytes: int | None = None
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    differs_from_lorax: list[str] = field(default_factory=list)
