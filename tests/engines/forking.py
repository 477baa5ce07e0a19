"""The loop of a program that runs under an engine's Python.

The engine is imported once and each case gets a forked process: the import is most of a start-up.
"""

import json
import multiprocessing
import os
import sys

import torch


def answer_cases(run):
    """A case is a line of JSON on standard input. Its result is saved, and then its `done` file appears."""
    for line in sys.stdin:
        case = json.loads(line)
        process = multiprocessing.get_context("fork").Process(target=_answer, args=(run, case))
        process.start()
        process.join()
        os.close(os.open(case["done"], os.O_CREAT))


def _answer(run, case):
    try:
        torch.save(run(case), case["result"])
    except Exception as error:
        torch.save({"error": f"{type(error).__name__}: {error}"}, case["result"])
        raise
