import pytest
from schedulers.preflight.pools import P4D

from metaflow_extensions.multinode.schedulers.batch import prices

price_of = prices.price_of.__wrapped__


def test_price_is_that_of_linux_on_demand_unless_a_setting_gives_it(inside, monkeypatch):
    assert (price_of(P4D), price_of("m5.large"), price_of(None)) == (20, None, None)
    monkeypatch.setattr(prices.settings, "price", {P4D: 7}.get)
    assert (price_of(P4D), price_of("p5.48xlarge")) == (7, 50)


@pytest.mark.parametrize("fault", ["deny", "throttle"])
def test_list_that_cannot_be_read_gives_no_price(inside, fault):
    getattr(inside.faults, fault)("pricing:GetProducts")
    assert price_of(P4D) is None and len(inside.calls("pricing:GetProducts")) == 1
