"""Usage: consumer.py TOPIC GROUP. Prints a topic from the group's position on, until Ctrl-C."""

import contextlib
import sys

import raftlog

if len(sys.argv) != 3:
    sys.exit(__doc__)

with (
    contextlib.suppress(KeyboardInterrupt),
    raftlog.Client() as client,
    client.consumer(sys.argv[1], group=sys.argv[2]) as consumer,
):
    while True:
        sys.stdout.buffer.writelines(record.value + b"\n" for record in consumer.poll())
        sys.stdout.buffer.flush()
        # Only now, so that a crash repeats records and skips none.
        consumer.commit()
