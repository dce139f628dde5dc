"""The client of `rpc_server.py`. It imports only built-in modules, because each command starts a new process."""

import _socket
import marshal


def call(path, name, *arguments):
    connection = _socket.socket(_socket.AF_UNIX)
    connection.connect(path)
    connection.sendall(marshal.dumps((name, *arguments)))
    connection.shutdown(_socket.SHUT_WR)
    response = b"".join(iter(lambda: connection.recv(65536), b""))
    connection.close()
    return marshal.loads(response)
