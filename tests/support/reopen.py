"""A script that opens and closes an engine several times, and prints what the process holds after each."""

import json
import os
import sys
import tempfile
import threading

import psutil

from engine import Engine, Request

if __name__ == "__main__":
    process, closed = psutil.Process(), []
    for _ in range(int(sys.argv[1])):
        with Engine() as engine:
            engine.generate(Request("Hi", mix_prompt="Ho", max_new_tokens=2))
        closed.append(engine)  # Nothing may depend on the garbage collector.
        held = {
            "python threads": [thread.name for thread in threading.enumerate()],
            "native threads": process.num_threads(),
            "descriptors": process.num_fds(),
            "children": len(process.children()),
            "files": os.listdir(tempfile.gettempdir()),
        }
        print(json.dumps(held))
