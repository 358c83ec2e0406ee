"""Changes one stored byte, or deletes one row or line, and then puts it back."""

import sqlite3
from contextlib import closing, contextmanager
from urllib.parse import parse_qs, urlsplit

import psycopg
from psycopg.sql import SQL, Identifier

from turnledger_infrastructure.stores.urls import path_in


def tamperer(kind, url):
    return closing({"jsonl": Lines, "sqlite": SqliteRows, "postgres": PostgresRows}[kind](url))


def flipped(data, chance):
    changed = bytearray(data)
    # Half are one bit, which is likelier to leave a digit a digit, and so to go unnoticed.
    mask = 1 << chance.randrange(8) if chance.random() < 0.5 else chance.randrange(1, 256)
    changed[chance.randrange(len(changed))] ^= mask
    return bytes(changed)


class Lines:
    def __init__(self, url):
        self.root = path_in(url)
        self.original = {file: file.read_bytes() for file in self._files()}

    def _files(self):
        return sorted(file for file in self.root.rglob("*") if file.is_file())

    @contextmanager
    def tampered(self, chance, *, delete):
        # By size alone, the small files of bookkeeping would seldom be chosen.
        weights = [len(content) + 500 for content in self.original.values()]
        [(file, content)] = chance.choices(list(self.original.items()), weights)
        lines = content.splitlines(keepends=True)
        [number] = chance.choices(range(len(lines)), map(len, lines))
        lines[number] = b"" if delete else flipped(lines[number], chance)
        file.write_bytes(b"".join(lines))
        yield f"line {number + 1} of {file.relative_to(self.root)} became {lines[number]!r}"
        for file in self._files():
            if file not in self.original:
                file.unlink()
        for file, content in self.original.items():
            file.write_bytes(content)

    def close(self):
        pass


class Rows:
    def __init__(self, connection):
        self.connection, self.rows = connection, []
        for table in self.tables:
            connection.execute(f"CREATE TEMPORARY TABLE original_{table} AS SELECT * FROM {table}")
            cursor = connection.execute(f"SELECT * FROM {table} ORDER BY 1")
            columns = [column[0] for column in cursor.description]
            self.rows += [(table, dict(zip(columns, row, strict=True))) for row in cursor]

    @contextmanager
    def tampered(self, chance, *, delete):
        table, row = chance.choice(self.rows)
        key, id = next(iter(row.items()))
        where = f"WHERE {key} = {self.parameter}"
        if delete:
            self.connection.execute(f"DELETE FROM {table} {where}", [id])
            yield f"{table} lost {id}"
        else:
            yield f"in {table}, for {id}, {self._change(table, row, where, id, chance)}"
        self.connection.execute(f"DELETE FROM {table}")
        self.connection.execute(f"INSERT INTO {table} SELECT * FROM original_{table}")

    def _change(self, table, row, where, id, chance):
        while True:
            column, old = chance.choice([item for item in row.items() if item[1] is not None])
            value = self.parameter
            if isinstance(old, int):
                width = chance.choice([1, 8])
                low = flipped(old.to_bytes(8, "little")[:width], chance)
                new = int.from_bytes(low + old.to_bytes(8, "little")[width:], "little", signed=True)
            elif isinstance(old, str):
                new, value = flipped(old.encode(), chance), self.as_text
            else:
                new = flipped(old, chance)
            try:
                self.connection.execute(f"UPDATE {table} SET {column} = {value} {where}", [new, id])
                return f"{column} became {new!r}"
            except self.refusals:
                continue

    def close(self):
        self.connection.close()


class SqliteRows(Rows):
    tables = ("turnledger_events", "turnledger_heads")
    parameter, as_text, refusals = "?", "CAST(? AS TEXT)", sqlite3.IntegrityError

    def __init__(self, url):
        super().__init__(sqlite3.connect(path_in(url), isolation_level=None))


class PostgresRows(Rows):
    tables = ("turnledger_events", "turnledger_stream_heads")
    parameter, as_text = "%s", "convert_from(%s, 'UTF8')"
    refusals = (psycopg.IntegrityError, psycopg.DataError)

    def __init__(self, url):
        parts = urlsplit(url.replace("+psycopg", "", 1))
        options = parse_qs(parts.query)
        schema = options.pop("schema")[-1]
        plain = {name: values[-1] for name, values in options.items()}
        connection = psycopg.connect(parts._replace(query="").geturl(), autocommit=True, **plain)
        connection.execute(SQL("SET search_path = {}").format(Identifier(schema)))
        super().__init__(connection)
