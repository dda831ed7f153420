"""Brokers, with relays on the links that the run cuts: between them, and from one worker to each."""

import multiprocessing
import re
from contextlib import ExitStack
from functools import partial

from tests.support.brokers import Broker
from tests.support.processes import free_port
from tests.support.relay import CuttableRelay
from tests.support.waiting import PATIENCE_SECONDS

# A node listens on three ports in a row, and their relays on the next three.
CLIENTS, CONTROLLER, PEERS, RELAY = range(4)
CONTEXT = multiprocessing.get_context("spawn")


class Network(ExitStack):
    """A link is an event, which is clear while it is cut. There is one of each kind for each broker."""

    def __init__(self, folder, size):
        super().__init__()
        self._ports = ports = [free_port(2 * RELAY) for _ in range(size)]
        self.brokers = [
            Broker(folder / f"node-{port}", _relayed_peers(port, ports), port=port, cluster=ports) for port in ports
        ]
        self.peer_links, self.worker_links = ([CONTEXT.Event() for _ in ports] for _ in range(2))
        self.worker_address = ",".join(_address(port + CLIENTS + RELAY) for port in ports)

    def start(self):
        for link in self.peer_links + self.worker_links:
            link.set()
        # In a process of their own, so that no work of the run's holds them up.
        listening = CONTEXT.Event()
        relays = CONTEXT.Process(target=_relay, args=(self._ports, self.peer_links, self.worker_links, listening))
        relays.start()
        self.callback(relays.kill)
        assert listening.wait(PATIENCE_SECONDS)
        for broker in self.brokers:
            self.callback(broker.kill)
            broker.start(wait=False)
        for broker in self.brokers:
            broker.wait_until_ready()


def _address(port):
    return f"127.0.0.1:{port}"


def _relayed_peers(port, ports):
    """The properties by which the other nodes reach this one only through its relays."""

    def listeners(shift):
        others = f"CONTROLLER://{_address(port + CONTROLLER + shift)},PEERS://{_address(port + PEERS + shift)}"
        return f"PLAINTEXT://{_address(port)},{others}"

    voters = (f"{node}@{_address(each + CONTROLLER + RELAY)}" for node, each in enumerate(ports, 1))
    properties = {
        "controller.quorum.voters": ",".join(voters),
        "listeners": listeners(0),
        "advertised.listeners": listeners(RELAY),
        "inter.broker.listener.name": "PEERS",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PEERS:PLAINTEXT",
    }
    return properties if len(ports) > 1 else {}


def _relay(ports, peer_links, worker_links, listening):
    def both_ends(target, client_id):
        """A node has its id in the names of all its clients, such as raft-client-2. It always reaches itself."""
        source = int(re.search(r"\d+", client_id)[0]) - 1 if client_id else target
        return [] if source == target else [peer_links[source], peer_links[target]]

    with ExitStack() as stack:
        routes = {port: port + RELAY for port in ports}
        for index, port in enumerate(ports):
            stack.enter_context(CuttableRelay(port, lambda _, own=worker_links[index]: [own], routes, port + RELAY))
            for own in (port + CONTROLLER, port + PEERS):
                stack.enter_context(CuttableRelay(own, partial(both_ends, index), None, own + RELAY))
        listening.set()
        multiprocessing.parent_process().join()
