"""On PYTHONPATH, this refuses and logs any Python process's attempt to leave the machine.

It also hides the packages named in NOT_INSTALLED, from imports and from searches alike.
"""

import os
import socket
import sys
from importlib.machinery import PathFinder

_HERE = (None, "", "localhost", "::1", "0.0.0.0", socket.gethostname())
_HIDDEN = os.environ.get("NOT_INSTALLED", "").split()


def _refuse_network(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in _HERE and not str(host).startswith("127."):
        with open(os.environ["NETWORK_LOG"], "a") as log:
            print(host, file=log)
        raise OSError(f"offline: {host}")


class _Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in _HIDDEN else super().find_spec(name, path, target)

    @classmethod
    def find_distributions(cls, *args, **kwargs):
        found = PathFinder.find_distributions(*args, **kwargs)
        return (each for each in found if each._normalized_name not in _HIDDEN)


sys.addaudithook(_refuse_network)
sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
