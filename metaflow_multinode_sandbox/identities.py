"""Fake credentials, and who stands behind each."""

import secrets
from dataclasses import dataclass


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
