"""What an encrypted store lends its views. The secret columns in `columns.py` find it here."""

from typing import Protocol

from sqlalchemy import Connection, Dialect

# Each database of views has a dialect object of its own, which is all that a column's type sees.
_ATTRIBUTE = "turnledger_cipher"


class Cipher(Protocol):
    """What does not decrypt gives None. `encrypt_alike` gives equal bytes for equal bytes."""

    def encrypt(self, plain: bytes) -> bytes: ...

    def decrypt(self, stored: bytes) -> bytes | None: ...

    def encrypt_alike(self, plain: bytes) -> bytes: ...

    def decrypt_alike(self, stored: bytes) -> bytes | None: ...

    def digest(self, plain: bytes) -> bytes: ...


def use_cipher(connection: Connection, cipher: Cipher | None) -> None:
    setattr(connection.dialect, _ATTRIBUTE, cipher)


def cipher_of(dialect: Dialect) -> Cipher | None:
    return getattr(dialect, _ATTRIBUTE, None)
