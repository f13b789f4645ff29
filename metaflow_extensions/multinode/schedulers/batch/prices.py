"""What an instance type costs."""

import json
from functools import cache

from ... import internals, settings
from ...gang.errors import GangError
from .api import ask, aws_errors, connect

# Of an instance as Batch starts it. The list has dozens of products for each type.
PRODUCT = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


@cache
def price_of(instance_type: str | None) -> float | None:
    """Dollars an hour: the setting, or else the price on demand. No run fails or waits long for it."""
    if (given := settings.price(instance_type)) or not instance_type:
        return given
    try:
        wanted = PRODUCT | {"instanceType": instance_type, "regionCode": connect("batch").meta.region_name}
        filters = [{"Type": "TERM_MATCH", "Field": field, "Value": value} for field, value in wanted.items()]
        with aws_errors("pricing"):
            # Only a few regions serve the list, and each has the prices of all.
            quick = {"retries": {"total_max_attempts": 1}, "connect_timeout": 2, "read_timeout": 5}
            client = internals.aws_client("pricing", region_name="us-east-1", **quick)
        prices = {
            float(dimension["pricePerUnit"]["USD"])
            for product in ask(client, "get_products", "PriceList", ServiceCode="AmazonEC2", Filters=filters)
            for term in json.loads(product)["terms"].get("OnDemand", {}).values()
            for dimension in term["priceDimensions"].values()
        } - {0}
    except (GangError, KeyError, ValueError):
        return None
    return prices.pop() if len(prices) == 1 else None
