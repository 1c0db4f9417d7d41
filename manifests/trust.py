"""The entries of a store's trust log."""

from typing import Literal

from manifests.codec import Record

Role = Literal["approver", "runner"]


class TrustChange(Record, frozen=True):
    """Gives `key` these roles from now on (none removes it), or sets whether approver and runner must differ."""

    key: str | None = None
    roles: tuple[Role, ...] = ()
    name: str = ""
    separate: bool | None = None
