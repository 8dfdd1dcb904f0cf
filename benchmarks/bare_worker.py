"""The least that a subprocess can do to run code and call back: one line of JSON each way."""

import contextlib
import json
import signal
import socket
import sys

link = socket.socket(fileno=int(sys.argv[1]))
lines = link.makefile("rb")


def say(**message):
    link.sendall(json.dumps(message).encode() + b"\n")


def echo(x):
    say(call=x)
    return json.loads(lines.readline())["reply"]


signal.signal(signal.SIGINT, signal.default_int_handler)
variables = {"echo": echo}
for line in lines:
    with contextlib.suppress(KeyboardInterrupt):
        exec(json.loads(line)["code"], variables)
    say(value=variables.get("r"))
