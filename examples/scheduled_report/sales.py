import csv
from collections import Counter
from pathlib import Path

from treadle import tool


@tool(idempotent=True, read_only=True)
def sales_by_region() -> dict[str, int]:
    """The sales of each region and the total, in euros."""
    sales: Counter[str] = Counter()
    with Path(__file__).with_name("orders.csv").open(newline="", encoding="utf-8-sig") as orders:
        for order in csv.DictReader(orders):
            sales[order["region"]] += int(order["euros"])
    return dict(sales.most_common()) | {"total": sales.total()}


def has_the_total(report: str) -> bool | str:
    total = str(sales_by_region()["total"])
    return total in report.replace(",", "") or "Call sales_by_region, and give its total in the whole report."
