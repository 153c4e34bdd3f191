"""Runs in a guest. Evaluates each line of its input, and prints the result or the error's class."""

import socket
import struct
import sys
import time

GATEWAY = "169.254.0.22"
#: Only turns a hang into a result that no test expects.
socket.setdefaulttimeout(20)
held = {}


def tcp(host, port=7):
    with socket.create_connection((host, port)) as stream:
        return echo(stream)


def echo(stream):
    stream.sendall(b"ok")
    return stream.recv(100).decode()


def hold(name, host, port=7):
    held[name] = stream = socket.create_connection((host, port))
    if port == 80:
        stream.sendall(f"GET /echo HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        stream.recv(1000)
    return echo(stream)


def crowd(host, count, close):
    """Opens connections until one has to wait. Returns how many did not."""
    for number in range(count):
        try:
            held[host, number] = stream = socket.create_connection((host, 7), timeout=2)
        except TimeoutError:
            return number
        if close:
            stream.close()
    return count


def udp(host, message=b"ok", name=None, options=None):
    if (sender := held.get(name)) is None:
        sender = socket.socket(type=socket.SOCK_DGRAM)
        if options:
            sender.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, options)
        sender.connect((host, 7))
    if name:
        held[name] = sender
    sender.send(message)
    return "ok" if options or sender.recv(65535) == message else "garbled"


def http(host, name=None):
    with socket.create_connection((host, 80)) as stream:
        stream.sendall(f"GET / HTTP/1.1\r\nHost: {name or host}\r\n\r\n".encode())
        return stream.makefile().read().rpartition("\n")[2]


def lookup(name):
    return socket.gethostbyname(name)


def wait_for_name(name):
    while (address := attempt(lambda: lookup(name))) == "gaierror":
        time.sleep(0.1)
    return address


def hammer(*hosts, until):
    """Every outcome of sending to each host in turn, until the host `until` answers."""
    outcomes = set()
    while attempt(lambda: udp(until)) != "ok":
        outcomes.add(tuple(attempt(lambda host=host: udp(host)) for host in hosts))
    return outcomes


def tell_the_year(host):
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        while True:
            sender.sendto(time.strftime("%Y").encode(), (host, 7))
            time.sleep(0.001)


def ask(name, server=GATEWAY, by_tcp=False, extra=b""):
    """One raw query, whose answer is an address or an error code."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    query = struct.pack("!6H", 77, 0x100, 1, 0, 0, 0) + labels + b"\0\0\1\0\1"
    with socket.socket(type=socket.SOCK_STREAM if by_tcp else socket.SOCK_DGRAM) as client:
        client.connect((server, 53))
        client.send((len(query + extra).to_bytes(2) if by_tcp else b"") + query + extra)
        reply = client.recv(4096)[2 * by_tcp :]
    assert reply[:2] == query[:2] and reply[12 : len(query)] == query[12:]
    return f"code {reply[3] & 15}" if reply[3] & 15 else socket.inet_ntoa(reply[-4:])


def frame(source, host, message):
    """A datagram that is written straight to the link, from another hardware address."""
    datagram = struct.pack("!4H", 999, 7, 8 + len(message), 0) + message
    addresses = socket.inet_aton(source) + socket.inet_aton(host)
    header = struct.pack("!4H2BH", 0x4500, 20 + len(datagram), 1, 0, 64, 17, 0) + addresses
    checksum = (-sum(struct.unpack("!10H", header)) % 0xFFFF).to_bytes(2)
    ethernet = bytes.fromhex("02aea9fe0016 020000000099 0800")
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as link:
        link.bind(("eth0", 0))
        link.send(ethernet + header[:10] + checksum + header[12:] + datagram)
    return "sent"


def arp(count):
    """Asks for the gateway in the names of many hosts."""
    head = bytes.fromhex("ffffffffffff 020000000099 0806 0001 0800 0604 0001 020000000099")
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as link:
        link.bind(("eth0", 0))
        for host in range(1, count + 1):
            link.send(head + bytes([192, 0, 2, host, *bytes(6)]) + socket.inet_aton(GATEWAY))
    return "sent"


def attempt(call):
    try:
        return call()
    except Exception as error:
        return type(error).__name__


for line in sys.stdin:
    print(attempt(lambda line=line: eval(line)), flush=True)
