"""Runs a function in a process of its own. It forks from one that has already imported the slowest libraries."""

import os
import runpy
import sys
from functools import cache
from multiprocessing import forkserver, get_context
from types import SimpleNamespace
from unittest import mock

from local_server import COMMAND_MODULE, CPU_ENVIRONMENT, HAS_GPU, PRIVATE_ENVIRONMENT

ENVIRONMENT = PRIVATE_ENVIRONMENT | ({} if HAS_GPU else CPU_ENVIRONMENT)
_BEFORE_ANY_TEST = dict(os.environ)  # the test that first needs a child may have set variables of its own


@cache
def context():
    forkserver.set_forkserver_preload(["tests.preload_for_gpu" if HAS_GPU else "tests.preload"])
    paths = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONDONTWRITEBYTECODE": ""}
    with mock.patch.dict(os.environ, _BEFORE_ANY_TEST | ENVIRONMENT | paths, clear=True):
        forkserver.ensure_running()
    return get_context("forkserver")


def start(function, *arguments, log=None):
    """Gives the process, and a pipe that will hold its result or its error."""
    results, pipe = context().Pipe(duplex=False)
    own_variables = dict(os.environ.items() - _BEFORE_ANY_TEST.items())
    process = context().Process(target=_main, args=(function, arguments, own_variables, log, pipe))
    process.start()
    pipe.close()
    return process, results


def call(function, *arguments, log=None):
    return result_of(*start(function, *arguments, log=log))


def result_of(process, results):
    try:
        result, error = results.recv()
    finally:
        process.join()
    if error:
        raise error
    return result


def launch_vllm(arguments, variables, log):
    """As `local_server.launch_afresh`, without the imports."""
    log.touch()
    process, results = start(run_module, COMMAND_MODULE, arguments, variables, log=log)
    own = {"pid": process.pid, "terminate": process.terminate, "wait": process.join, "results": results}
    return SimpleNamespace(**own, poll=lambda: process.exitcode)


def run_module(module, arguments, variables):
    """As `python -m`, as the leader of a session."""
    os.setsid()
    os.environ |= variables
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")


def _main(function, arguments, variables, log, pipe):
    os.environ |= variables | ENVIRONMENT
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    if log:
        output = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC)
        for stream in (1, 2):
            os.dup2(output, stream)
    try:
        pipe.send((function(*arguments), None))
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        pipe.send((None, error))
