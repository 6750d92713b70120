"""`python -m tests.compat.programs PROGRAM FOLDER` answers the calls of a `Process`."""

import importlib
import os
import pickle
import sys
import traceback
from pathlib import Path

import p2psync
from tests.compat.programs import held

name, folder = sys.argv[1:]
assert Path(p2psync.__file__).parents[1] == Path(folder), f"{p2psync.__file__} is of the wrong build"
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
calls = os.fdopen(os.dup(0), "rb")
functions = vars(importlib.import_module(f"tests.compat.programs.{name}")) | {"reset": held.close}
while calls.peek():
    function, args, kwargs = pickle.load(calls)
    try:
        answer = pickle.dumps((functions[function](*args, **kwargs), None))
    except Exception:
        answer = pickle.dumps((None, traceback.format_exc()))
    answers.write(answer)
    answers.flush()
held.close()
