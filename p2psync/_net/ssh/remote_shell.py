"""What the far machine's shell is asked to run, and how its output shows that we are through to p2psync.

That shell may be fish or csh. So a command has only what they all read alike: no backslash, `!` or line break, and one
level of single quotes. Nothing of the user's goes into it but `--remote-command`: the rest travels on standard input.
"""

from __future__ import annotations

import shlex
from collections.abc import Sequence

# Start-up files may print anything before it. In the far end's greeting, the protocol's number follows.
MARK = b"\n\x01p2psync "
NOT_FOUND = 127

# Installers put conda and venvs into files that only a login shell or an interactive one reads. Such a shell is asked
# for its environment, with its input and output kept apart from ours.
_SEARCH = (
    "for how in -lc -lic -ic; do command -v p2psync >/dev/null && break; "
    'eval "$(echo "echo; echo p2psync-env; export -p; echo p2psync-done" | '
    'timeout -s KILL 15 "${SHELL:-sh}" $how "exec sh" 2>/dev/null | '
    'sed -n -e "/^p2psync-done/q" -e "1,/^p2psync-env/d" -e p)"; done; '
    'PATH="$PATH:$HOME/.local/bin"; '
    f'command -v p2psync >/dev/null || exit {NOT_FOUND}; exec p2psync "$@"'
)


def start(arguments: Sequence[str], remote_command: str | None) -> str:
    """The command that runs `p2psync ARGUMENTS`. `remote_command` is shell text, which stands for `p2psync`."""
    program = remote_command or f"sh -c '{_SEARCH}' sh"
    return f"{program} {shlex.join(arguments)}"
