"""A store in one file, which the routers of one machine share."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from router.store.backend import RECORD_BYTES, TIMEOUT_S, Bytes, StoreError, check_format, tenant_of

Result = TypeVar("Result")

_APPLICATION_ID = int.from_bytes(b"TYRS")
_SWEPT_AT_ONCE = 64

_FORMAT_1 = f"""
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE records (key TEXT PRIMARY KEY, expires REAL NOT NULL);
CREATE INDEX records_by_expiry ON records (expires);
CREATE TABLE fields (
    key TEXT NOT NULL REFERENCES records ON DELETE CASCADE,
    name TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (key, name)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = 1;
COMMIT;
"""

_TO_FORMAT_2 = f"""
BEGIN IMMEDIATE;
CREATE TABLE sizes (
    key TEXT PRIMARY KEY REFERENCES records ON DELETE CASCADE,
    tenant TEXT NOT NULL,
    bytes INTEGER NOT NULL
);
CREATE TABLE usage (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
CREATE TRIGGER count_record AFTER INSERT ON sizes BEGIN
    INSERT INTO usage VALUES (new.tenant, new.bytes)
    ON CONFLICT (tenant) DO UPDATE SET bytes = bytes + new.bytes;
END;
CREATE TRIGGER uncount_record AFTER DELETE ON sizes BEGIN
    UPDATE usage SET bytes = bytes - old.bytes WHERE tenant = old.tenant;
END;
INSERT INTO sizes
SELECT key, substr(key, 1, instr(key, '#') - 1), {RECORD_BYTES} + sum(length(value))
FROM fields GROUP BY key;
PRAGMA user_version = 2;
COMMIT;
"""

_USED = "SELECT total(bytes) FILTER (WHERE tenant = :tenant), total(bytes) FROM"


def default_path() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data, "tokenyard", "responses.sqlite3")


class SqliteBackend:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        # Not the loop's own threads: a stuck disk must leave those free to tokenize prompts.
        self._thread = ThreadPoolExecutor(1, "response-store")

    async def open(self) -> None:
        def check_and_sweep(db: sqlite3.Connection) -> None:
            check_format(_pragma(db, "user_version"), str(self._path))
            query = "SELECT key FROM records WHERE expires <= ? LIMIT ?"
            expired = db.execute(query, (now := time.time(), _SWEPT_AT_ONCE)).fetchall()
            for (key,) in expired:
                db.execute("DELETE FROM records WHERE key = ? AND expires <= ?", (key, now))

        await self._run(check_and_sweep)

    async def reserve(self, key: str, size: int, ttl_s: float, quota: Bytes) -> Bytes | None:
        def fits(tenant: float, store: float) -> bool:
            return tenant + size <= quota.tenant and store + size <= quota.store

        def reserve(db: sqlite3.Connection) -> Bytes | None:
            db.execute("BEGIN IMMEDIATE")
            given = {"tenant": tenant_of(key), "now": (now := time.time())}
            tenant, store = db.execute(f"{_USED} usage", given).fetchone()
            if not fits(tenant, store):
                # Expired records are erased a few at a time, and stop counting at once.
                query = f"{_USED} records CROSS JOIN sizes USING (key) WHERE expires <= :now"
                expired = db.execute(query, given).fetchone()
                tenant, store = tenant - expired[0], store - expired[1]
                if not fits(tenant, store):
                    return Bytes(int(tenant), int(store))
            db.execute("INSERT INTO records VALUES (?, ?)", (key, now + ttl_s))
            _count(db, key, size)
            return None

        return await self._run(reserve)

    async def put(self, key: str, fields: Mapping[str, bytes], ttl_s: float) -> None:
        def put(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM records WHERE key = ?", (key,))
            db.execute("INSERT INTO records VALUES (?, ?)", (key, time.time() + ttl_s))
            _set(db, key, fields)

        await self._run(put)

    async def read(self, key: str, *fields: str) -> list[bytes | None]:
        def read(db: sqlite3.Connection) -> list[bytes | None]:
            query = (
                "SELECT name, value FROM records JOIN fields USING (key) "
                f"WHERE key = ? AND expires > ? AND name IN ({', '.join('?' * len(fields))})"
            )
            found = dict(db.execute(query, (key, time.time(), *fields)))
            return [found.get(field) for field in fields]

        return await self._run(read)

    async def update(self, key: str, fields: Mapping[str, bytes], unless: str) -> bool:
        def update(db: sqlite3.Connection) -> bool:
            db.execute("BEGIN IMMEDIATE")
            query = (
                "SELECT 1 FROM records WHERE key = :key AND expires > :now "
                "AND NOT EXISTS (SELECT 1 FROM fields WHERE key = :key AND name = :unless)"
            )
            if not db.execute(query, {"key": key, "now": time.time(), "unless": unless}).fetchall():
                return False
            _set(db, key, fields)
            return True

        return await self._run(update)

    async def renew(self, keys: Sequence[str], ttl_s: float) -> None:
        now = time.time()
        query = "UPDATE records SET expires = ? WHERE key = ? AND expires > ?"
        await self._run(lambda db: db.executemany(query, [(now + ttl_s, key, now) for key in keys]))

    async def delete(self, key: str) -> bool:
        query = "DELETE FROM records WHERE key = ? AND expires > ?"
        return await self._run(lambda db: db.execute(query, (key, time.time())).rowcount > 0)

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await asyncio.wrap_future(self._thread.submit(connection.close))

    async def _run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        def transact() -> Result:
            self._connection = self._connection or self._connect()
            with self._connection as db:
                return work(db)

        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await asyncio.wrap_future(self._thread.submit(transact))
        except (sqlite3.Error, OSError) as error:
            cause = str(error) or f"no answer in {TIMEOUT_S:g} s"
            raise StoreError(f"The response store {self._path} cannot be used: {cause}.") from None

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # SQLite does not wait for its turn to change the journal mode, so routers take turns here.
        with FileLock(f"{self._path}.lock", timeout=TIMEOUT_S), ExitStack() as on_failure:
            self._path.touch(mode=0o600)
            db = sqlite3.connect(self._path, timeout=TIMEOUT_S)
            on_failure.callback(db.close)
            if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                db.executescript(_FORMAT_1)
            if _pragma(db, "application_id") != _APPLICATION_ID:
                raise StoreError(
                    f"{self._path} is not a response store. Set responses.store to a new file."
                )
            if _pragma(db, "user_version") == 1:
                db.executescript(_TO_FORMAT_2)
            # A flush to disk for each write would bound the rate of responses by the disk's.
            for setting in "foreign_keys = ON", "secure_delete = ON", "synchronous = NORMAL":
                db.execute(f"PRAGMA {setting}")
            on_failure.pop_all()
            return db


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _set(db: sqlite3.Connection, key: str, fields: Mapping[str, bytes]) -> None:
    rows = [(key, name, value) for name, value in fields.items()]
    db.executemany("INSERT OR REPLACE INTO fields VALUES (?, ?, ?)", rows)
    (size,) = db.execute("SELECT total(length(value)) FROM fields WHERE key = ?", (key,)).fetchone()
    _count(db, key, RECORD_BYTES + int(size))


def _count(db: sqlite3.Connection, key: str, size: int) -> None:
    db.execute("DELETE FROM sizes WHERE key = ?", (key,))
    db.execute("INSERT INTO sizes VALUES (?, ?, ?)", (key, tenant_of(key), size))
