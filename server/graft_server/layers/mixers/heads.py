"""A rank's share of heads that come in groups, each with one key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GroupedHeads:
    """It has every group that its heads belong to, so neighbours may both have one."""

    heads: range
    group_size: int

    @property
    def groups(self) -> range:
        return range(self.heads.start // self.group_size, self.heads[-1] // self.group_size + 1)

    @property
    def bounds(self) -> tuple[int, ...]:
        """Where each group starts among its own heads, and their end."""
        return *(max(0, group * self.group_size - self.heads.start) for group in self.groups), len(self.heads)


def features(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)
