"""What `load` is asked for beside its Plan. A field has the name of its command-line option."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ovbench.schema.base import Frozen
from ovbench.schema.input_limits import MAX_REQUESTS, MAX_SEQUENCES
from ovbench.schema.load import Load, Slo
from ovbench.schema.plan import Axis, Count, Several, Tokens
from ovbench.schema.quantities import Seconds, Share

DEFAULT_CONCURRENCY = (1, 4, 16)
DEFAULT_MAX_IN_FLIGHT = 512
_FEWEST_DEFAULT_REQUESTS = 20
_DEFAULT_REQUESTS_PER_USER = 4
_DEFAULT_ARRIVALS = 50
_LIMIT = re.compile(r"(ttft|tpot|e2e)(?:[_-]ms)?(?:<=|[=:<])(\d+(?:\.\d+)?)(ms|s)?")


def _limit(text: object) -> tuple[str, float]:
    found = _LIMIT.fullmatch(str(text).replace(" ", "").lower())
    if not found or not float(found[2]):
        raise ValueError("should name ttft, tpot or e2e with a time above zero, such as ttft=500ms or e2e=2s")
    return f"{found[1]}_ms", float(found[2]) * (1000 if found[3] == "s" else 1)


InFlight = Annotated[Count, Field(le=MAX_SEQUENCES)]


class LoadPlan(Frozen):
    concurrency: Axis[InFlight] = ()
    rate: Axis[Annotated[float, Field(ge=0.001, le=100_000)]] = ()
    requests: Annotated[Count, Field(le=MAX_REQUESTS)] | None = None
    duration: Seconds | None = None
    max_in_flight: InFlight | None = None
    slo: Several[Annotated[tuple[str, float], BeforeValidator(_limit)]] = ()
    attainment: Share | Literal["100%"] | None = None
    kv_cache_tokens: Axis[Tokens] = ()
    max_batched_tokens: Axis[Tokens] = ()

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.concurrency and self.rate:
            raise ValueError("--concurrency is a closed loop, and --rate an open one.\nGive one of them.")
        if self.max_in_flight and not self.rate:
            raise ValueError("--max-in-flight limits an open loop.\nAdd --rate, or leave it out.")
        if self.attainment and not self.slo:
            raise ValueError("--attainment is the share of requests within --slo.\nAdd --slo ttft=500ms.")
        if len(dict(self.slo)) < len(self.slo):
            raise ValueError("--slo gives one figure two limits.\nKeep one of them.")
        if self.concurrency and self.requests and self.requests < (users := max(self.concurrency)):
            raise ValueError(
                f"--requests {self.requests} cannot keep {users} users busy.\n"
                f"It counts for a whole level: give {users} at least, and better {4 * users}."
            )
        if self.rate and self.duration and not self.requests:
            for rate in self.rate:
                if not 1 <= (count := round(rate * self.duration)) <= MAX_REQUESTS:
                    raise ValueError(
                        f"--rate {rate:g} for {self.duration:g} s makes {count:,} requests, and a level "
                        f"takes 1 to {MAX_REQUESTS:,}.\nChange --rate or --duration."
                    )
        return self

    @property
    def users(self) -> tuple[int, ...]:
        """The levels of a closed loop. Of the default ones, those that the requests can keep busy."""
        feasible = [users for users in DEFAULT_CONCURRENCY if users <= (self.requests or users)]
        return tuple(sorted(self.concurrency or feasible))

    def levels(self, workload_ids: tuple[str, ...], timeout_s: float, seed: int) -> list[Load]:
        """From the lightest to the heaviest."""
        shared = Load(
            workload_ids=workload_ids,
            duration_s=self.duration,
            timeout_s=timeout_s,
            seed=seed,
            slo=self._slo(),
        )
        if self.rate:
            fields = {
                "requests": self._requests(_DEFAULT_ARRIVALS),
                "max_in_flight": self.max_in_flight or DEFAULT_MAX_IN_FLIGHT,
            }
            return [shared.model_copy(update={"rate": rate, **fields}) for rate in sorted(self.rate)]
        return [
            shared.model_copy(
                update={
                    "concurrency": users,
                    "requests": self._requests(
                        max(_FEWEST_DEFAULT_REQUESTS, _DEFAULT_REQUESTS_PER_USER * users)
                    ),
                }
            )
            for users in self.users
        ]

    def _requests(self, default: int) -> int | None:
        return self.requests or (None if self.duration else default)

    def _slo(self) -> Slo | None:
        share = {"attainment": 1.0 if self.attainment == "100%" else self.attainment}
        return Slo.model_validate(dict(self.slo) | (share if self.attainment else {})) if self.slo else None
