"""Runs in a guest, for test_proxy.py.

Port 8000 is on every address, 8001 on IPv4's loopback alone, and 8443 speaks TLS on the loopback.
"""

import base64
import hashlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Upgrade"]:
            return self.websocket()
        # HTTP/1.0, so a body ends with its connection.
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        if self.path == "/events":
            self.wfile.write(b"data: first\n\n")
            threading.Event().wait()
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.wfile.write(json.dumps({"path": self.path, "headers": headers}).encode())

    def websocket(self):
        """Echoes short text messages."""
        key = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        self.protocol_version = "HTTP/1.1"
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(key.digest()).decode())
        if protocol := self.headers["Sec-WebSocket-Protocol"]:
            self.send_header("Sec-WebSocket-Protocol", protocol)
        self.end_headers()
        while (head := self.rfile.read(6))[:1] == b"\x81":
            masked = self.rfile.read(head[1] & 0x7F)
            text = bytes(byte ^ head[2 + index % 4] for index, byte in enumerate(masked))
            self.wfile.write(bytes([0x81, len(text)]) + text)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self):
        """Leaves out the lookup of the host's name, which waits for DNS."""
        self.socket.bind(self.server_address)


addresses = [("", 8000), ("127.0.0.1", 8001), ("127.0.0.1", 8443)]
servers = [Server(address, Handler) for address in addresses]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("identity.pem")
servers[2].socket = context.wrap_socket(servers[2].socket, server_side=True)
for server in servers:
    threading.Thread(target=server.serve_forever, args=[3600]).start()
print("ready", flush=True)
