"""One model's entry in the data that ships with genai-prices. Nothing is fetched."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, TieredPrices, TimeOfDateConstraint

from treadle.models.prices import Price, Pricing

_DAY, _HALF_HOUR = 86400, 1800


def pricing_of(provider: str, model: str, base: str) -> Pricing:
    now = datetime.now(UTC)
    info = _find(provider, model, base)
    period = _valid_for(info, now)
    expires = (now.timestamp() // period + 1) * period
    if info is None:
        return Pricing(expires=expires)
    prices = info.get_prices(now)
    fee = _rate(prices.requests_kcount, 0) or 0.0
    return Pricing(info.context_window, _tiers(prices), fee / 1000, expires)


def _valid_for(info: ModelInfo | None, now: datetime) -> int:
    """Prices change at midnight UTC, or on the half hour where there are off-peak hours."""
    rules = [each.constraint for each in info.prices] if info and isinstance(info.prices, list) else []
    if any(isinstance(rule, TimeOfDateConstraint) for rule in rules):
        return _HALF_HOUR
    return _DAY if any(rule and not rule.active(now) for rule in rules) else 90 * _DAY


def _find(provider: str, model: str, base: str) -> ModelInfo | None:
    if provider == "huggingface":  # priced by the host that the name picks: ORG/MODEL:HOST
        model, _, host = model.partition(":")
        provider, base = f"huggingface_{host}", ""
    if provider == "aws":  # an ARN ends with the model's id, unless it names an application's own profile
        model = model.rpartition("/")[2]
    snapshot = get_snapshot()
    if base:
        with suppress(LookupError):  # a gateway is taken to charge the provider's own prices
            provider = snapshot.find_provider(None, None, base).id
    try:
        return snapshot.find_provider_model(model.removeprefix("models/"), None, provider, None)[1]
    except LookupError:
        return None


def _tiers(prices: ModelPrice) -> tuple[tuple[int, Price], ...]:
    rates = (prices.input_mtok, prices.output_mtok, prices.cache_read_mtok, prices.cache_write_mtok)
    starts = {tier.start for rate in rates if isinstance(rate, TieredPrices) for tier in rate.tiers}
    tiers = []
    for above in sorted({0, *starts}):
        taken, given, read, written = (_rate(rate, above + 1) for rate in rates)
        tiers.append((above, Price(taken or 0.0, given or 0.0, read, written)))
    return tuple(tiers)


def _rate(rate: Decimal | TieredPrices | None, tokens: int) -> float | None:
    if isinstance(rate, TieredPrices):
        return float([rate.base, *(tier.price for tier in rate.tiers if tokens > tier.start)][-1])
    return None if rate is None else float(rate)
