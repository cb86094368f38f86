"""Who is asking: a token in a header, or the cookie that signing in with one gave."""

import hashlib
import hmac

from itsdangerous import BadData, URLSafeTimedSerializer
from starlette.requests import HTTPConnection

from nanhunt_worker.settings import Settings, Token

ANONYMOUS = "local"
COOKIE = "nanhunt_session"
SESSION_S = 30 * 24 * 3600


class People:
    def __init__(self, settings: Settings) -> None:
        self._tokens = settings.tokens

    def identify(self, request: HTTPConnection) -> str | None:
        if not self._tokens:
            return ANONYMOUS
        if header := request.headers.get("authorization"):
            scheme, _, secret = header.partition(" ")
            if scheme.lower() == "bearer":
                token = self.token(secret)
                return token.owner if token else None
        cookie = request.cookies.get(COOKIE, "")
        return next((token.owner for token in self._tokens if _vouches_for(token, cookie)), None)

    def token(self, secret: str) -> Token | None:
        given = secret.strip().encode()
        return next((t for t in self._tokens if hmac.compare_digest(t.secret.get_secret_value().encode(), given)), None)


def session_cookie(token: Token) -> str:
    return _signer(token).dumps(token.owner)


def _vouches_for(token: Token, cookie: str) -> bool:
    try:
        return _signer(token).loads(cookie, max_age=SESSION_S) == token.owner
    except BadData:
        return False


def _signer(token: Token) -> URLSafeTimedSerializer:
    # The token is the key, so a session outlives a restart and ends when its token is withdrawn.
    secret = token.secret.get_secret_value()
    return URLSafeTimedSerializer(secret, salt=COOKIE, signer_kwargs={"digest_method": hashlib.sha256})
