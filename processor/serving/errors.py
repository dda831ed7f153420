"""Why a request gets no answer."""

from http import HTTPStatus

from f3.artifacts.errors import F3Error


class Refused(F3Error):
    """`status` is what a server replies with."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = int(status)
