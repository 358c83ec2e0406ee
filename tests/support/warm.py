"""`subprocess`, for Python programs whose start-up is not what is being tested.

Importing Turnledger takes most of a short program's time. So one Python imports it, and each
program is a fork of that. The fork is handed to the test as its own child, with its own arguments,
folder, environment and pipes, and it can be signalled and waited for like any other.

Use `subprocess` itself to test what a new process imports, or what differs between two starts.
Only Linux can hand a child over. Elsewhere each program starts from nothing.
"""

import ctypes
import gc
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
from functools import cache
from importlib import import_module, invalidate_caches
from types import ModuleType

LOADED = (
    "turnledger.api.ledger",
    "turnledger.cli.app",
    "turnledger_infrastructure.stores.jsonl",
    "turnledger_infrastructure.stores.postgres",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "pydantic.type_adapter",
    "rich.table",
)
SDKS = ("anthropic.resources", "openai.resources.chat")
_SET_CHILD_SUBREAPER = 36
_asking = threading.Lock()


class Popen(subprocess.Popen):
    """Forks for `python [-u] -c` and `-m`. The program finds the `imported` modules loaded too."""

    def __init__(self, command, *, imported=(), **options):
        self._imported = imported
        super().__init__(command, **options)

    def _execute_child(self, command, *options):
        words = [os.fspath(word) for word in command]
        is_plain = words[0] == sys.executable and words[1 + (words[1] == "-u")] in ("-c", "-m")
        if sys.platform != "linux" or not is_plain:
            return super()._execute_child(command, *options)
        (folder, environment), pipes = options[4:6], options[9:15]
        given = pipes[0], pipes[3], pipes[5]
        files = [usual if file == -1 else file for usual, file in enumerate(given)]
        environment = dict(os.environ if environment is None else environment)
        order = words[1:], os.path.abspath(folder or "."), environment  # noqa: PTH100
        with _asking:
            _, line = _parent(os.getpid(), self._imported)
            # The fork's own parent ends at once, and an orphan goes to the nearest subreaper.
            ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(line, [pickle.dumps(order)], files)
                self.pid = int(line.recv(32))
            finally:
                ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def run(command, *, input=None, capture_output=False, check=False, timeout=120, **options):
    if capture_output:
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with Popen(command, **options) as process:
        try:
            printed = process.communicate(input, timeout)
        finally:
            process.kill()
    ran = subprocess.CompletedProcess(command, process.returncode, *printed)
    if check:
        ran.check_returncode()
    return ran


@cache
def _parent(owner, imported):
    """It ends when its owner does, because the line closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [sys.executable, __file__, str(theirs.fileno()), *LOADED, *imported]
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with theirs:
        return subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd="/", **quiet), ours


def _forked_for(line):
    """Returns only in a fork, with its order."""
    while True:
        order, files, *_ = socket.recv_fds(line, 2**20, 3)
        if not order:
            os._exit(0)
        hear, tell = os.pipe()
        if not (between := os.fork()):
            if pid := os.fork():
                os.write(tell, b"%d" % pid)
                os._exit(0)
            for usual, file in enumerate(files):
                os.dup2(file, usual)
        else:
            os.waitpid(between, 0)
            line.send(os.read(hear, 32))
        for file in (hear, tell, *files):
            os.close(file)
        if not between:
            line.close()
            return pickle.loads(order)


def _become(words, folder, environment):
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    is_unbuffered = words[0] == "-u" or bool(environment.get("PYTHONUNBUFFERED"))
    _open_streams(is_unbuffered)
    kind, program, *arguments = words[1:] if words[0] == "-u" else words
    paths = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    usual = [path for path in sys.path if path not in inherited]
    sys.path[:] = [{"-c": "", "-m": folder}[kind], *paths, *usual]
    invalidate_caches()
    sys.argv[:] = [kind, *arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    if kind == "-c":
        exec(compile(program, "<string>", "exec"), vars(main))
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


def _open_streams(is_unbuffered):
    """The old ones remember what kind of file they were opened on."""
    for number, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        buffering = 0 if number and is_unbuffered else -1
        file = open(number, "wb" if number else "rb", buffering, closefd=False)  # noqa: SIM115
        by_line = number == 2 or file.isatty()
        new = type(old)(file, old.encoding, old.errors, "\n", by_line, is_unbuffered)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


if __name__ == "__main__":
    del sys.path[0]
    gc.disable()
    for module in sys.argv[2:]:
        import_module(module)
    gc.freeze()
    gc.enable()
    _become(*_forked_for(socket.socket(fileno=int(sys.argv[1]))))
