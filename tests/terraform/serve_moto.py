"""Serves the repaired moto on a free loopback port, prints the port, and ends when stdin closes."""

import gc
import logging
import sys

from moto.server import ThreadedMotoServer

from metaflow_multinode_sandbox import moto_infra

if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto_infra.install()
    gc.freeze()
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    print(server.get_host_and_port()[1], flush=True)
    sys.stdin.read()
    server.stop()
