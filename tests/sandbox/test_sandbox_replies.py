"""How the sandbox's replies travel."""

import socket
from urllib.parse import urlsplit

PUT = b"PUT /bucket/key HTTP/1.1\r\nHost: sandbox\r\n"


def connect(aws):
    address = urlsplit(aws.endpoint)
    return socket.create_connection((address.hostname, address.port), timeout=60)


def test_a_short_reply_comes_in_one_piece(aws):
    for _ in range(200):
        with connect(aws) as connection:
            connection.sendall(PUT + b"Content-Length: 0\r\n\r\n")
            headers, _, body = connection.recv(4096).partition(b"\r\n\r\n")
        assert body and b"Content-Length: %d\r\n" % len(body) in headers


def test_an_upload_is_told_to_continue_before_it_sends_its_body(aws):
    with connect(aws) as connection:
        connection.sendall(PUT + b"Content-Length: 1\r\nExpect: 100-continue\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 100 Continue")
