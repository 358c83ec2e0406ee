"""Workers that do a little of everything across tenants, and write down what they were told."""

import json
import os
import random
import signal
import time
import traceback
from contextlib import ExitStack, suppress
from itertools import count

from turnledger import Conflict, Ledger, LedgerError, Message, SessionBusy, StoreError
from turnledger.testing.workers import PATIENCE_SECONDS, Worker

TENANTS = ("amber", "birch", "cedar")
SESSIONS = ("s0", "s1", "s2", "s3")
MIX = {"append": 8, "turn": 4, "list": 2, "search": 2, "follow": 3, "erase": 1}


def text_of(event):
    message = getattr(event.data, "message", None)
    return message.text if message and not event.erased else None


class Client:
    """Each text is one word that no other has, after the names of its tenant and session."""

    def __init__(self, url, name, seed):
        self._url, self._name, self._chance = url, name, random.Random(f"{seed} {name}")
        self._ledger, self._cursors, self._last_said = None, {}, {}

    def run(self, file, numbers):
        with file.open("ab", buffering=0) as journal:
            for number in numbers:
                op = self._plan(f"{self._name}n{number}")
                journal.write(_line(op | {"start": time.monotonic_ns()}))
                journal.write(_line(self._do(op) | {"id": op["id"], "end": time.monotonic_ns()}))
        if self._ledger:
            self._ledger.close()

    def _plan(self, id):
        chance = self._chance
        [kind] = chance.choices(list(MIX), MIX.values())
        tenant, session = chance.choice(TENANTS), chance.choice(SESSIONS)
        parts = {"append": chance.randint(1, 3), "turn": 2}.get(kind, 0)
        texts = [f"{tenant} {session} {id}p{part}" for part in range(parts)]
        plan = {"id": id, "kind": kind, "tenant": tenant, "session": session, "texts": texts}
        return plan | {"user": f"{tenant}-{session}", "variant": chance.random() < 0.3}

    def _do(self, op):
        try:
            self._ledger = self._ledger or Ledger(self._url)
            return {"answer": getattr(self, op["kind"])(self._ledger.for_tenant(op["tenant"]), op)}
        except LedgerError as error:
            time.sleep(0.02)
            return {"error": error.code, "detail": str(error)}
        except Exception:
            return {"error": "crash", "detail": traceback.format_exc()}

    def _write(self, ledger, op, write):
        """It is sent again after a failure, and now and then after a success."""

        def attempt():
            session = ledger.session(op["session"], create=True, user=op["user"])
            return {"versions": write(session), "stream": session._stream.id.name}

        answer = None
        with suppress(Conflict, SessionBusy, StoreError):
            answer = attempt() | {"at_once": True}
        if op["variant"] or not answer:
            answer = attempt()
        self._last_said[op["tenant"]] = op["texts"][0]
        return answer

    def append(self, ledger, op):
        def write(session):
            last = session.append(*map(Message.user, op["texts"]), key=op["id"]).version
            return list(range(last - len(op["texts"]) + 1, last + 1))

        return self._write(ledger, op, write)

    def turn(self, ledger, op):
        def write(session):
            question, reply = op["texts"]
            with session.turn(Message.user(question), key=op["id"], wait=0.1, lease=1) as turn:
                if not turn.answered:
                    session.append(Message.assistant(reply))
            said = {message.text: message.version for message in session.history()}
            return [said.get(text) for text in op["texts"]]

        return self._write(ledger, op, write)

    def list(self, ledger, op):
        return {info.id: [info.user, info.version] for info in ledger.sessions()}

    def search(self, ledger, op):
        sought = self._last_said.get(op["tenant"], "nothing")
        found = ledger.search(sought.split()[-1]) + ledger.search(op["session"], limit=50)
        return {"sought": sought, "texts": [hit.text for hit in found]}

    def follow(self, ledger, op):
        """It follows one tenant or all, from where it last stopped."""
        scope = "" if op["variant"] else op["tenant"]
        after = self._cursors.get(scope)
        events = list(ledger.follow(after=after, all_tenants=not scope, timeout=0))
        self._cursors[scope] = events[-1].cursor if events else after
        texts = list(filter(None, map(text_of, events)))
        return {"of": scope, "after": after, "cursors": [e.cursor for e in events], "texts": texts}

    def erase(self, ledger, op):
        named = {"user": op["user"]} if op["variant"] else {"session_id": op["session"]}
        return ledger.erase(**named).events


def _line(entry):
    return json.dumps(entry).encode() + b"\n"


def operations_in(folder):
    """Those of a killed worker may lack an `end`."""
    operations = {}
    for file in sorted(folder.glob("*.journal")):
        for line in file.read_bytes().split(b"\n")[:-1]:
            entry = json.loads(line)
            operations.setdefault(entry["id"], {}).update(entry)
    return list(operations.values())


class Load(ExitStack):
    """Workers run until the block ends, and are then killed. The seed does not fix their timing."""

    def __init__(self, url, folder, chance, workers):
        super().__init__()
        self._url, self._folder, self._chance = url, folder, chance
        self._names, self._seed = (f"w{number}" for number in count()), chance.random()
        self._workers = [self._start() for _ in range(workers)]

    def _start(self):
        name = next(self._names)

        def work(report):
            report(os.getpid())
            Client(self._url, name, self._seed).run(self._folder / f"{name}.journal", count())

        worker = self.enter_context(Worker(work))
        return worker, worker.next_report()

    def let_run(self, answers):
        goal, deadline = self._answers() + answers, time.monotonic() + PATIENCE_SECONDS
        while self._answers() < goal:
            assert time.monotonic() < deadline, operations_in(self._folder)[-3:]
            time.sleep(0.05)

    def _answers(self):
        return sum(file.read_bytes().count(b'{"answer"') for file in self._folder.glob("*.journal"))

    def kill(self):
        index = self._chance.randrange(len(self._workers))
        self._workers[index][0].kill()
        self._workers[index] = self._start()

    def freeze(self, longest):
        _, pid = self._chance.choice(self._workers)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(self._chance.uniform(0, longest))
        os.kill(pid, signal.SIGCONT)
