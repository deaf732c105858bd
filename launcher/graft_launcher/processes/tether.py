"""`python tether.py PROGRAM ARGUMENT...` becomes PROGRAM, which Linux kills when the launcher dies.

Children also exit when their stdin closes, but one that is stopped or stuck would not notice. This is a
program and not a `preexec_fn`, which can deadlock in a parent that has threads.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    os.execv(sys.argv[1], sys.argv[1:])
