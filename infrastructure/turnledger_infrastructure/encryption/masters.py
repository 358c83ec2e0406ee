"""Master keys, which wrap the keys in a keyring and are stored in none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from turnledger_domain.errors import InvalidArgument, KeyringError
from turnledger_infrastructure.encryption.ciphers import KEY_BYTES, Key, proof_of


@runtime_checkable
class KeyService(Protocol):
    """A master key that is held elsewhere. Any thread may call it, once for each key."""

    def wrap(self, key: bytes) -> bytes:
        """Encrypt these 32 bytes."""

    def unwrap(self, wrapped: bytes) -> bytes:
        """Give back what `wrap` was given, or raise."""


Master: TypeAlias = bytes | KeyService


class Wrapped(NamedTuple):
    key: bytes
    proof: bytes


class _Local:
    def __init__(self, secret: bytes) -> None:
        self._key = Key(secret)

    def wrap(self, key: bytes) -> bytes:
        return self._key.encrypt(key, b"turnledger key")

    def unwrap(self, wrapped: bytes) -> bytes:
        return self._key.decrypt(wrapped, b"turnledger key") or b""


class MasterKey:
    def __init__(self, master: object) -> None:
        if isinstance(master, bytes | bytearray) and len(master) == KEY_BYTES:
            master = _Local(bytes(master))
        if isinstance(master, type) or not isinstance(master, KeyService):
            raise InvalidArgument(
                f"A master key is {KEY_BYTES} random bytes, or an object with wrap() and unwrap(). "
                "Decode one that `turnledger keys` printed with base64.b64decode."
            )
        self._service = master

    def wrap(self, secret: bytes, log: str, stream: str) -> Wrapped:
        return Wrapped(_asked(self._service.wrap, secret), proof_of(secret, log, stream))

    def unwrap(self, wrapped: Wrapped, log: str, stream: str) -> bytes | None:
        """None if another master wrapped it, or if it is damaged or another stream's."""
        secret = _asked(self._service.unwrap, wrapped.key) if type(wrapped.key) is bytes else b""
        return secret if proof_of(secret, log, stream) == wrapped.proof else None


def _asked(service: Callable[[bytes], bytes], given: bytes) -> bytes:
    """A service's error may quote a key, so only its type is passed on, and it is not chained."""
    try:
        if isinstance(answer := service(given), bytes):
            return answer
        fault, retryable = f"returned {type(answer).__name__} and not bytes", False
    except Exception as error:
        fault, retryable = f"raised {type(error).__name__}", True
    raise KeyringError(
        f"The key service {fault}. Check that it can be reached, and that it has this keyring's "
        "master key.",
        retryable=retryable,
    )


class Masters:
    """The master keys that a process was given. A keyring has a `sample` that its own unwraps."""

    def __init__(self, masters: Sequence[MasterKey]) -> None:
        self.all = list(masters)
        self._known: dict[Wrapped, MasterKey] = {}

    def of(self, sample: Wrapped, place: object) -> MasterKey:
        if known := self._known.get(sample):
            return known
        failure = KeyringError(
            f"The master key is not that of the keyring at {place}. If it has been rotated, give "
            "the new one."
        )
        for master in self.all:
            try:
                if master.unwrap(sample, "", ""):
                    return self._known.setdefault(sample, master)
            except KeyringError as error:  # A service refuses what another key has wrapped.
                failure = error
        raise failure
