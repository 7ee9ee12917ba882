"""Load the model, then answer batches until the engine hangs up."""

import contextlib
import os
import sys
import time

from homeserve.kinds.embedding.protocol import Computed, LoadEmbedder
from homeserve.process.channel import Loaded, connect_to_parent, log_to_parent
from homeserve.values.errors import HomeserveError

_NICENESS = 5  # it keeps every core busy, and the daemon must still answer urgent requests


def main() -> None:
    channel = connect_to_parent()
    os.nice(_NICENESS)
    # Imported late, so that a hung import dies with the parent.
    from homeserve.kinds.embedding.embedder.runner import EmbeddingRunner

    with contextlib.suppress(EOFError, ConnectionError):
        load: LoadEmbedder = channel.receive()
        try:
            load.model.verify()
            runner = EmbeddingRunner(load.model.path, load.params, load.reranks)
            load.model.verify()
        except HomeserveError as error:
            channel.send(error)
            return
        channel.send(Loaded(runner.allocations, runner.devices))
        try:
            while True:
                inputs = channel.receive()
                began_s = time.monotonic()
                channel.send(Computed(runner.compute(inputs), time.monotonic() - began_s))
        except HomeserveError as error:
            log_to_parent("error", str(error))
            sys.exit(1)


if __name__ == "__main__":
    main()
