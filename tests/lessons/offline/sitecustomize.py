"""On PYTHONPATH, this refuses and logs any Python process's attempt to leave the machine."""

import os
import socket
import sys

_HERE = (None, "", "localhost", "::1", "0.0.0.0", socket.gethostname())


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


sys.addaudithook(_refuse_network)
