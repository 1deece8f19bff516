"""A worker process: reads pickled jobs from its standard input and answers on its standard output.

It is run as a file and imports the package late, so that it heeds its parent from its first moment.
"""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any, BinaryIO


def _listen(messages: BinaryIO, inbox: "queue.SimpleQueue[Any]") -> None:
    """Pass messages on. The input closes when the parent ends, however it ends, and so does this process."""
    try:
        while True:
            inbox.put(pickle.load(messages))
    finally:
        os._exit(0)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    messages, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # Whatever a plug-in reads or prints must stay out of the messages.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(messages, inbox), daemon=True).start()
    sys.path[:] = inbox.get()

    gc.disable()  # what the imports make lives for ever, and collecting it would only take time
    import robustbench_lm.evaluation  # noqa: F401  (seconds of imports, spent during the preflight)
    from robustbench_lm.engines.devices import find_devices, keep_freed_memory
    from robustbench_lm.errors import BenchError, describe

    gc.freeze()
    gc.enable()
    keep_freed_memory()
    setup, store, name = pickle.loads(inbox.get())
    device = None
    while True:
        message = inbox.get()
        try:
            if device is None:
                setup.apply()
                device = find_devices(name)[0]
            answer = pickle.loads(message).do(store, device)
        except BenchError as error:
            answer = error
        except Exception as error:
            answer = BenchError(f"a worker cannot take this run's jobs: {describe(error)}")
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
