"""Answers every request at once with one fixed token. It shows what the client and loopback take by themselves."""

import socket
import sys

ANSWER = b'HTTP/1.1 200 OK\r\n\r\ndata: {"content":"a"}\n\n0\r\n\r\n'

with socket.create_server(("127.0.0.1", int(sys.argv[1]))) as listener:
    print("Ready: ", flush=True)
    while True:
        with listener.accept()[0] as connection:
            while connection.recv(1 << 16):
                connection.sendall(ANSWER)
