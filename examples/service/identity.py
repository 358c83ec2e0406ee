"""Who is calling. It comes from a signed token, and never from what a request merely claims.

With an identity provider, delete `issue` and have `verify` check that provider's key.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import jwt
from fastapi import HTTPException

AUDIENCE = "chat-service"


@dataclass(frozen=True)
class Caller:
    """Staff approve calls, and read all of their own tenant."""

    tenant: str
    user: str
    is_staff: bool = False


class Tokens:
    def __init__(self, secret: str) -> None:
        if len(secret) < 32:
            raise ValueError("SERVICE_SECRET needs 32 random characters or more.")
        self._secret = secret

    def issue(self, caller: Caller, *, hours: float = 12) -> str:
        claims = {"tenant": caller.tenant, "sub": caller.user, "staff": caller.is_staff}
        expiry = datetime.now(UTC) + timedelta(hours=hours)
        return jwt.encode({**claims, "aud": AUDIENCE, "exp": expiry}, self._secret, "HS256")

    def verify(self, token: str, *, scheme: str = "Bearer") -> Caller:
        try:
            claims = jwt.decode(
                token,
                self._secret,
                algorithms=["HS256"],
                audience=AUDIENCE,
                options={"require": ["exp", "sub", "tenant"]},
            )
        except jwt.InvalidTokenError:
            raise HTTPException(401, "Sign in again.", {"WWW-Authenticate": scheme}) from None
        return Caller(claims["tenant"], claims["sub"], claims.get("staff") is True)
