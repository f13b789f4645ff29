"""`@card(type="multinode")`. Every flow imports this module, so the drawing is imported late."""

from __future__ import annotations

from typing import Any

# Not from `metaflow.cards`, which is half made when another extension imports it and so has this one loaded.
from metaflow.plugins.cards.card_modules.card import MetaflowCard


class MultinodeCard(MetaflowCard):
    """Draws the journal that the node's supervisor passes to `refresh`."""

    type = "multinode"
    RUNTIME_UPDATABLE = True
    # The live page has all its parts from the start, and updates them in place.
    RELOAD_POLICY = MetaflowCard.RELOAD_POLICY_NEVER

    def __init__(self, **_: Any) -> None:
        pass

    def render(self, task: Any) -> str:
        return self._page(task, self.runtime_data, is_live=False)

    def render_runtime(self, task: Any, data: dict[str, Any]) -> str:
        return self._page(task, data, is_live=True)

    def refresh(self, task: Any, data: dict[str, Any]) -> dict[str, Any]:
        from .card_layout import components

        return components(data.get("user") or {})

    def _page(self, task: Any, data: dict[str, Any], is_live: bool) -> str:
        from metaflow.cards import BlankCard

        parts = list(self.refresh(task, data).values())
        title = f"Gang of step {task.parent.id}"
        return str(BlankCard(options={"title": title}, components=parts).render(task, runtime=is_live))


CARDS = [MultinodeCard]
