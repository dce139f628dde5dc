"""A minimal RPC server, which keeps the state and logic of a fake in the test process."""

import marshal
import socketserver
import threading
from pathlib import Path
from tempfile import TemporaryDirectory


class RpcServer:
    """Serves the methods of `target` on a Unix socket. Each connection carries one call and its result."""

    def __init__(self, target):
        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                name, *arguments = marshal.loads(self.rfile.read())
                self.wfile.write(marshal.dumps(getattr(target, name)(*arguments)))

        self._directory = TemporaryDirectory()  # socket paths have a length limit
        self.path = str(Path(self._directory.name, "socket"))
        self._server = socketserver.ThreadingUnixStreamServer(self.path, Handler)
        self._server.socket.listen(256)
        threading.Thread(target=self._server.serve_forever, args=[0.01]).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._directory.cleanup()
