"""Every launcher flag. `--help`, the environment variables and docs/reference/flags.md all come from here.

Flags are declared in groups, so that each part of the launcher takes only those that it reads. A group may
hold another, and the order of the fields is the order in the help. No group has a repr: some hold secrets.
"""
