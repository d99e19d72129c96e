"""Runs at the start of every Python process that has this folder on its PYTHONPATH."""

import ipaddress
import os
import sys


def refuse_the_network(event, arguments):
    """Note and refuse each attempt to look up or reach another host."""
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    try:
        local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = False
    if not local:
        with open(os.environ["TEST_NETWORK_CALLS"], "a") as calls:
            print(event, host, file=calls)
        raise OSError("The test allows no network.")


if "TEST_NETWORK_CALLS" in os.environ:
    sys.addaudithook(refuse_the_network)
