"""AWS's price list, which moto lacks. The figures are round, so that nobody takes them for AWS's."""

import itertools
import json
import math
from typing import Any

DOLLARS = {"p3.2xlarge": 3, "p3.8xlarge": 12, "p3.16xlarge": 24, "p4d.24xlarge": 20, "p5.48xlarge": 50}
# As on AWS, one type is many products. Each of these is given with what it multiplies the price by.
VARIANTS: dict[str, dict[str, float]] = {
    "operatingSystem": {"Linux": 1, "Windows": 1.25},
    "tenancy": {"Shared": 1, "Dedicated": 1.1},
    "preInstalledSw": {"NA": 1, "SQL Web": 1.5},
    "capacitystatus": {"Used": 1, "AllocatedCapacityReservation": 0},
    "marketoption": {"OnDemand": 1, "CapacityBlock": 0},
}


def products(query: dict[str, Any]) -> dict[str, Any]:
    wanted, found = {each["Field"]: each["Value"] for each in query.get("Filters", ())}, []
    for instance_type, *variant in itertools.product(DOLLARS, *VARIANTS.values()):
        attributes = dict(zip(VARIANTS, variant, strict=True))
        price = DOLLARS[instance_type] * math.prod(VARIANTS[name][each] for name, each in attributes.items())
        attributes |= {"instanceType": instance_type, "regionCode": wanted.get("regionCode", "us-east-1")}
        if query["ServiceCode"] == "AmazonEC2" and wanted.items() <= attributes.items():
            rate = {"unit": "Hrs", "pricePerUnit": {"USD": f"{price:.10f}"}}
            terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}}
            found.append(json.dumps({"product": {"attributes": attributes}, "terms": terms}))
    return {"FormatVersion": "aws_v1", "PriceList": found}
