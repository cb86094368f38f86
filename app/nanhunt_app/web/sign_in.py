"""Signing in to the form with a token."""

import logging
import re
from importlib.resources import files
from typing import Annotated

from fastapi import APIRouter, Form, Query, Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from jinja2 import Template

from nanhunt_app.web.people import COOKIE, SESSION_S, People, session_cookie

SIGN_IN = "/sign-in"
OWN_PATH = re.compile(r"/(?![/\\])[!-~]*")  # "//host" and "/\host" lead to other sites

log = logging.getLogger(__name__)


def routes(people: People) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    page = Template(files(__package__).joinpath("sign_in.html.j2").read_text(encoding="utf-8"), autoescape=True)

    def onward(path: str) -> RedirectResponse:
        return RedirectResponse(path if OWN_PATH.fullmatch(path) else "/", status_code=303)

    @router.get(SIGN_IN)
    def ask(request: Request, back: Annotated[str, Query(alias="next")] = "/") -> Response:
        return onward(back) if people.identify(request) else HTMLResponse(page.render(back=back))

    @router.post(SIGN_IN)
    def sign_in(
        request: Request,
        secret: Annotated[str, Form(alias="token")] = "",
        back: Annotated[str, Form(alias="next")] = "/",
    ) -> Response:
        token = people.token(secret)
        if token is None:
            log.warning("sign-in refused from %s", request.client and request.client.host)
            return HTMLResponse(page.render(back=back, refused=True))
        answer = onward(back)
        secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
        answer.set_cookie(COOKIE, session_cookie(token), SESSION_S, httponly=True, samesite="lax", secure=secure)
        return answer

    @router.post("/sign-out")
    def sign_out() -> Response:
        answer = onward(SIGN_IN)
        answer.delete_cookie(COOKIE)
        return answer

    return router
