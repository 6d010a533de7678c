"""The calls of /api/v1/quotas."""

from packhorse.client.calls import Client
from packhorse.model.api import Receipt
from packhorse.model.api.quotas import QuotaChange, QuotaInfo


def list_quotas(client: Client) -> list[QuotaInfo]:
    return client.transport.call("GET", "/quotas", list[QuotaInfo])


def change_quota(client: Client, change: QuotaChange) -> Receipt:
    return client.change("PATCH", "/quotas", change)
