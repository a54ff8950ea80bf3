"""Usage: producer.py TOPIC. Appends each line of standard input, exactly once."""

import sys

import raftlog

if len(sys.argv) != 2:
    sys.exit(__doc__)

with raftlog.Client() as client, client.producer(sys.argv[1]) as producer:
    for line in sys.stdin.buffer:
        receipt = producer.send(line.removesuffix(b"\n"))
        # Waiting is optional. Without it, the lines go in batches and are much faster.
        print("offset", receipt.result().offset, file=sys.stderr)
