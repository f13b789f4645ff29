"""boto3 clients that ignore the profiles, credentials and proxies of the process that makes them."""

import os
import threading
from typing import Any

import botocore.session
from botocore.config import Config

from . import account


class ClientFactory:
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
