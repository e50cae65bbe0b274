"""Takes the names of folders, the user and the host out of text that is meant to be shared."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re

# An absolute path up to its last separator.
_FOLDERS = re.compile(r"""(?<![\w.])(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\'"]*[/\\])+""")


def anonymous(text: str) -> str:
    home = os.path.expanduser("~")
    if len(home) > 1:  # first, because it may hold spaces
        text = text.replace(home + os.sep, f"~{os.sep}home{os.sep}")
    text = _FOLDERS.sub("", text)
    names = {platform.node(): "HOST"}
    with contextlib.suppress(KeyError, OSError, ImportError):  # a user may have no name
        names[getpass.getuser()] = "USER"
    for name, mask in names.items():
        if name:
            text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", mask, text)
    return text
