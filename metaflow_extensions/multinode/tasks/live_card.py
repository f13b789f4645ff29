"""Feeds the gang's card from a node's supervisor."""

from typing import Any

from metaflow import current

from ..gang.failure import Failure

CARD_TYPE = "multinode"


def is_gang_card(decorator: Any) -> bool:
    return bool(decorator.name == "card" and decorator.attributes["type"] == CARD_TYPE)


def show(journal: dict[str, Any]) -> None:
    for card in current.card.get(type=CARD_TYPE):
        card.refresh(journal)


def final_data(journal: dict[str, Any] | None, failure: Failure | None) -> dict[str, Any]:
    ending = {"state": "failed", "cause": failure.report()} if failure else {"state": "succeeded"}
    return (journal or {}) | ending
