"""A worker process: reads pickled jobs from its standard input and answers on its standard output."""

import os
import pickle
import queue
import signal
import sys
import threading
from typing import Any

from robustbench_lm.errors import BenchError


def _listen(inbox: "queue.SimpleQueue[Any]") -> None:
    """Pass messages on. The input closes when the parent ends, however it ends, and so does this process."""
    try:
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a plug-in prints must stay out of the answers
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(inbox,), daemon=True).start()
    setup, store, device = pickle.loads(inbox.get())
    while True:
        message = inbox.get()
        try:
            if setup:
                setup.apply()
                setup = None
            answer = pickle.loads(message).do(store, device)
        except BenchError as error:
            answer = error
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
