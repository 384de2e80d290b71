"""The HTTP API of DeviceFarmer STF. The token goes into one header, and into nothing else."""

import os
import re
from typing import Any

import httpx

from deploykit.devices.base import printable
from deploykit.formats.config.project import PoolConfig
from deploykit.support.errors import BadInputError, DeviceError
from deploykit.support.interrupts import Interrupt

_TIMEOUT_S = 20.0
_BACKOFF_S = (0.5, 1.0, 2.0, 4.0)
_TRANSIENT = (502, 503, 504)


class StfError(DeviceError):
    def __init__(self, farm: str, message: str, remedy: str, status: int | None = None) -> None:
        super().__init__(farm, message, remedy)
        self.status = status
        self.retried = False  # An earlier try may have taken effect.


class StfApi:
    def __init__(self, name: str, config: PoolConfig) -> None:
        url = config.url or os.environ.get("STF_URL", "")
        self._name, self._variable = name, config.token_env
        self._token = os.environ.get(config.token_env, "").strip()
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", url):
            raise BadInputError(
                f"Pool {name} needs the address of an STF server, with no password in it.",
                "Set `url` in the pool, or STF_URL, to something like https://stf.example.com.",
            )
        if not re.fullmatch(r"[!-~]+", self._token):
            raise BadInputError(
                f"Pool {name} needs an access token in {config.token_env}.",
                "Make one in STF under Settings > Keys, and export it in that variable.",
            )
        self._client = httpx.Client(
            base_url=f"{url.rstrip('/').removesuffix('/api/v1')}/api/v1",
            headers={"Authorization": f"Bearer {self._token}"},
            timeout=_TIMEOUT_S,
        )

    def close(self) -> None:
        self._client.close()

    def call(self, method: str, path: str, interrupt: Interrupt, **body: object) -> dict[str, Any]:
        """Sends a request, and retries a few times while the server is busy or unreachable."""
        tries = 0
        while True:
            try:
                return self._call_once(method, path, body)
            except StfError as error:
                error.retried = tries > 0
                if error.status not in (None, *_TRANSIENT) or tries == len(_BACKOFF_S):
                    raise
            interrupt.sleep(_BACKOFF_S[tries])
            tries += 1

    def _call_once(self, method: str, path: str, body: dict[str, object]) -> dict[str, Any]:
        try:
            reply = self._client.request(method, path, json=body or None)
        except httpx.HTTPError as error:
            message = f"STF cannot be reached ({self._quoted(error)})."
            raise StfError(self._name, message, "Check its address and the network.") from None
        try:
            content = dict(reply.json())
        except (ValueError, TypeError):
            content = {"success": False, "description": "its reply is not STF's JSON"}
        if reply.is_success and content.get("success") is not False:
            return content
        said = self._quoted(content.get("description"))
        refused = reply.status_code == httpx.codes.UNAUTHORIZED
        raise StfError(
            self._name,
            f"STF answered {method} {path} with {reply.status_code}: {said}.",
            f"Check the token in {self._variable}." if refused else "Check the farm's health.",
            reply.status_code,
        )

    def _quoted(self, text: object) -> str:
        return printable(str(text).replace(self._token, "***"))[:200].rstrip(".")
