"""On PYTHONPATH, this keeps Python processes from other hosts, and lists their tries in a file."""

import os
import socket
import sys

OWN = {None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()}


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in OWN:
        with open(os.environ["REFUSED_HOSTS"], "a") as refused:
            print(host, sys.argv[0], file=refused)
        raise PermissionError(f"{host} is another host")


sys.addaudithook(refuse_other_hosts)
