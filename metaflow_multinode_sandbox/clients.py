"""Fake credentials, who stands behind each, and boto3 clients that use them."""

import os
import secrets
import threading
from dataclasses import dataclass
from typing import Any

import botocore.session
from botocore.config import Config

from . import account


class ClientFactory:
    """Ignores the profiles, credentials and proxies of the process that it is in."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint
        self._session = botocore.session.Session(
            session_vars={
                "profile": (None, None, None, None),
                "config_file": (None, None, os.devnull, None),
                "credentials_file": (None, None, os.devnull, None),
            }
        )
        # Clients may be shared between threads; sessions may not.
        self._lock = threading.Lock()

    def client(self, service: str, access_key: str, region: str = account.REGION, retries: int = 0) -> Any:
        with self._lock:
            return self._session.create_client(
                service,
                region_name=region,
                endpoint_url=self._endpoint,
                aws_access_key_id=access_key,
                aws_secret_access_key="sandbox",
                config=Config(proxies={}, retries={"max_attempts": retries}, defaults_mode="legacy"),
            )


@dataclass(frozen=True)
class Identity:
    role: str | None = None
    job_id: str | None = None


class Identities:
    """Access keys are random, since whoever can submit a job can run commands as this user."""

    def __init__(self, user_key: str) -> None:
        self._user_key = user_key
        self._by_key = {user_key: Identity()}

    def issue(self, role: str | None, job_id: str | None = None) -> str:
        key = "ASIA" + secrets.token_hex(8).upper()
        self._by_key[key] = Identity(role, job_id)
        return key

    def revoke_issued(self) -> None:
        self._by_key = {self._user_key: Identity()}

    def find(self, key: str) -> Identity | None:
        return self._by_key.get(key)
