"""A model for lm-eval that scores and generates in a worker."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ovbench.features.quality.session import ScoringSession, checked, continuation_span
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.case import Sampling
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.text import excerpt

_CONTEXT_IF_UNKNOWN = 2048
_MORE_LIKELY_THAN_NOT = math.log(0.5)
_UNDERSTOOD = {"until", "max_gen_toks", "do_sample", *Sampling.model_fields}


class HarnessModel(LM):  # type: ignore[misc]
    """Unlike lm-eval's own models, it refuses a request longer than the context, and never cuts it."""

    def __init__(
        self, session: ScoringSession, *, tells_greedy: bool = True, owns: contextlib.ExitStack | None = None
    ) -> None:
        """To tell whether a continuation is the greedy one takes a generation, which most tasks do not need.

        A model that `owns` its worker is used outside a run, so it warns of what a run gives a finding for.
        """
        super().__init__()
        self._session = session
        self._tells_greedy = tells_greedy
        self._may_warn = owns is not None
        self._owns = owns or contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._owns.close()

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        spans = []
        for request in requests:
            try:
                spans.append(continuation_span(self._session, *request.args))
            except InputError as error:
                raise InputError(f"{_place(request)}: {error.cause}", error.fix) from None
        scores = self._score(spans, requests)
        answers = [
            (sum(values), self._is_greedy(span, values)) for span, values in zip(spans, scores, strict=True)
        ]
        return self._finish("loglikelihood", requests, answers)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        # Echo reads the last token too, so a window is one shorter than the context.
        room = (self._session.case.model.context_length or _CONTEXT_IF_UNKNOWN) - 1
        totals = []
        for request in requests:
            ids = self._session.encode_prompt(request.args[0])
            windows = get_rolling_token_windows(ids, self._session.prefix_id(), room, context_len=1)
            spans = [
                Span(ids=(*given, *rest), scored=len(rest))
                for given, rest in map(make_disjoint_window, windows)
            ]
            totals.append(math.fsum(map(sum, self._score(spans, [request] * len(spans)))))
        return self._finish("loglikelihood_rolling", requests, totals)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        answers: list[str] = []
        for request in requests:
            self._session.show(f"answering {request.task_name}", len(answers), len(requests))
            answers.append(self._answer(request, seed=len(answers)))
        return self._finish("generate_until", requests, answers)

    def _score(self, spans: Sequence[Span], requests: Sequence[Any]) -> list[list[float]]:
        scores = self._session.score(spans, "lm-eval")
        return [checked(values, _place(request)) for values, request in zip(scores, requests, strict=True)]

    def _is_greedy(self, span: Span, values: Sequence[float]) -> bool:
        if (sure := min(values) > _MORE_LIKELY_THAN_NOT) or not self._tells_greedy:
            return sure
        output = self._session.generate(span.ids[: -span.scored], span.scored, mode="fixed")
        if output.token_ids is None:
            return output.text == self._session.decode(span.targets)
        return output.token_ids == span.targets

    def _answer(self, request: Any, seed: int) -> str:
        context, asked = request.args[:2]
        settings = normalize_gen_kwargs(asked)
        if unknown := [
            key for key in settings.keys() - _UNDERSTOOD if (key, settings[key]) != ("num_beams", 1)
        ]:
            raise InputError(f"{_place(request)}: generation with {min(unknown)} is not supported.")
        ids = self._session.encode_prompt(context) or [self._session.prefix_id()]
        limit, room = settings["max_gen_toks"], self._session.case.model.context_length
        if room and len(ids) + limit > room:
            raise TooLongError(
                f"{_place(request)}: it is {len(ids):,} tokens and asks for {limit:,} more, but the model "
                f"holds {room:,}.",
                "Use fewer examples, or lower the task's max_gen_toks.",
            )
        stops = tuple(filter(None, settings["until"]))
        sampling = Sampling(
            **{key: settings[key] for key in Sampling.model_fields & settings.keys()} | {"seed": seed}
        )
        text = self._session.generate(ids, limit, stop_strings=stops, sampling=sampling).text
        return min((text.partition(stop)[0] for stop in stops), key=len, default=text)

    def _finish(self, method: str, requests: Sequence[Any], answers: list[Any]) -> list[Any]:
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial(method, request.args, answer)
        if self._may_warn and (reason := self._session.fallback_reason()):
            self._may_warn = False
            warnings.warn(
                f"PagedAttention did not load, so {self._session.case.label} ran with SDPA: "
                f'{excerpt(reason, 300)}\nTo ask for it, pass attention="SDPA".',
                RuntimeWarning,
                stacklevel=3,
            )
        return answers


def _place(request: Any) -> str:
    return f"task {request.task_name}, document {request.doc_id}"
