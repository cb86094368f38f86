"""The service's log: one line for each event, on standard error, with every secret blanked."""

import logging
import re
from urllib.parse import unquote, urlsplit

from nanhunt_worker.settings import Settings


class Blanking(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z")
        secrets = [token.secret.get_secret_value() for token in settings.tokens]
        if settings.broker_url and (password := urlsplit(settings.broker_url.get_secret_value()).password):
            secrets += [password, unquote(password)]
        self._secret = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))) or "(?!)")

    def format(self, record: logging.LogRecord) -> str:
        return self._secret.sub("***", super().format(record))


def start_logging(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Blanking(settings))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("nanhunt_app", "nanhunt_worker"):
        logging.getLogger(package).setLevel(logging.INFO)
