"""Relays on loopback in front of a real broker, which refuse a write or cut the network."""

import socket
import struct
import threading
from contextlib import suppress

PRODUCE = 0


class Relay:
    """Passes Kafka's frames both ways. Replies name brokers, so those in `routes` are given their relays' ports."""

    def __init__(self, port, routes=None, own_port=0):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", own_port))
        self._sockets = {self._listener}
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._routes = {} if routes is None else routes
        self._routes[port] = self.port

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for each in list(self._sockets):
            self._close(each)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        try:
            first = client.recv(256, socket.MSG_PEEK)
            broker = socket.create_connection(("127.0.0.1", self._port))
        except OSError:
            return client.close()
        self._sockets |= {client, broker}
        gates = self._gates(first[14 : 14 + int.from_bytes(first[12:14])].decode(errors="replace"))
        threading.Thread(target=self._pass, args=(broker, client, self._reply, gates), daemon=True).start()
        self._pass(client, broker, self._request, gates)

    def _pass(self, source, destination, change, gates):
        with suppress(OSError), source.makefile("rb") as frames:
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while size := frames.read(4):
                frame = change(frames.read(int.from_bytes(size)))
                for gate in gates:
                    gate.wait()
                destination.sendall(size + frame)
        for gate in gates:
            gate.wait()
        self._close(destination)

    def _close(self, one):
        self._sockets.discard(one)
        with suppress(OSError), one:
            one.shutdown(socket.SHUT_RDWR)

    def _gates(self, client_id):
        """Events that must be set for anything to pass on this connection."""
        return ()

    def _request(self, frame):
        return frame

    def _reply(self, frame):
        for ports in list(self._routes.items()):
            frame = frame.replace(*(b"127.0.0.1" + struct.pack(">i", port) for port in ports))
        return frame


class CuttableRelay(Relay):
    """`gates` gives the events for a client id. While one is clear, frames are held. They arrive late, as by TCP."""

    def __init__(self, port, gates, routes=None, own_port=0):
        super().__init__(port, routes, own_port)
        self._gates = gates


class RefusingRelay(Relay):
    """The first produce request for `topic` names an unknown topic instead, as if the broker had yet to hear of it.

    That request is held for a moment, so that a client which does not wait for replies has sent its next one.
    """

    def __init__(self, broker_address, topic):
        super().__init__(int(broker_address.rpartition(":")[2]))
        self._topic = topic.encode()
        self.refused = False

    def _request(self, frame):
        if self.refused or int.from_bytes(frame[:2]) != PRODUCE or self._topic not in frame:
            return frame
        self.refused = True
        threading.Event().wait(0.3)
        return frame.replace(self._topic, b"_" * len(self._topic), 1)
