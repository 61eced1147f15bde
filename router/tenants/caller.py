"""Who makes a request, and how they want it queued."""

from dataclasses import dataclass

from router.tenants.keys import ANYONE, Key


@dataclass(frozen=True, slots=True)
class Caller:
    key: Key = ANYONE
    asked_priority: int | None = None
    pool: str | None = None  # The one pool that may answer.
    request_id: str | None = None  # By which the tenant can stop the request.

    @property
    def priority(self) -> int:
        """A request may lower its key's priority, and never raise it."""
        asked, granted = self.asked_priority, self.key.priority
        return granted if asked is None else min(asked, granted)

    @property
    def cache_salt(self) -> str:
        """A shared prefix cache would show one tenant, by its speed, what another has sent."""
        group = self.key.cache_group
        return f"group {group}" if group else f"tenant {self.key.tenant}"
