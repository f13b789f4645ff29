"""Cards that ranks fill and their supervisor renders."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from metaflow import current


def is_card(decorator: Any, card_type: str) -> bool:
    return bool(decorator.name == "card" and decorator.attributes["type"] == card_type)


def refresh_cards(card_type: str, data: Any) -> None:
    for card in current.card.get(type=card_type):
        card.refresh(data)


def card_ids() -> list[str]:
    return list(current.card._cards_meta) if "card" in current else []


def name_cards_after(text: str) -> None:
    """So a supervisor's cards replace those of an earlier one of the same task and attempt."""
    from metaflow.plugins.cards.component_serializer import CardComponentCollector

    ids = (hashlib.sha256(f"{text} {number}".encode()).hexdigest()[:32] for number in itertools.count())
    CardComponentCollector.create_uuid = staticmethod(ids.__next__)


def share_cards(ids: Sequence[str], *, may_render: bool) -> None:
    """Called before @card's hooks in a rank: its cards are the supervisor's, and one rank refreshes them."""
    from metaflow.plugins.cards.card_creator import CardCreator
    from metaflow.plugins.cards.component_serializer import CardComponentCollector

    CardComponentCollector.create_uuid = staticmethod(iter(ids).__next__)
    if not may_render:
        CardCreator.create = lambda *args, **kwargs: None


def export_cards() -> dict[str, Any]:
    return {
        card: {
            "components": current.card._serialize_components(card),
            "data": current.card._get_latest_data(card, final=True),
        }
        for card in card_ids()
    }


def import_cards(cards: Mapping[str, Any], except_type: str) -> None:
    if not cards:
        return
    current.card._serialize_components = lambda card: cards[card]["components"]
    for card, content in cards.items():
        if current.card._cards_meta[card]["type"] != except_type:
            manager = current.card._card_component_store[card]
            manager._get_latest_data = lambda final, mode, data=content["data"]: data | {"mode": mode}


def set_final_card_data(card_type: str, data: Any) -> None:
    """`refresh` would start a live rendering, which the final one would have to wait for."""
    for manager in current.card.get(type=card_type):
        manager._latest_user_data = data


def render_on_failure_too(card_decorator: Any) -> None:
    finish = card_decorator.task_finished
    card_decorator.task_finished = lambda step, flow, graph, _, *rest: finish(step, flow, graph, True, *rest)
