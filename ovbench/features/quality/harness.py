"""A model for lm-eval (the LM Evaluation Harness) that scores and generates in an ovbench worker.

A request is lm-eval's `Instance`, whose `args` hold its texts. A `Span` is a list of token ids of which the
last `scored` are to be scored; those are its `targets`.
"""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ovbench.features.quality.session import ScoringSession, require_finite
from ovbench.features.quality.spans import continuation_span
from ovbench.pipelines.text.protocols import Span
from ovbench.schema.case import Sampling
from ovbench.schema.errors import InputError, TooLongError
from ovbench.schema.text import excerpt

_CONTEXT_IF_UNKNOWN = 2048
_MORE_LIKELY_THAN_NOT = math.log(0.5)
_SUPPORTED_SETTINGS = {"until", "max_gen_toks", "do_sample", *Sampling.model_fields}


class HarnessModel(LM):  # type: ignore[misc]
    """An lm-eval model. Unlike lm-eval's own, it refuses a request longer than the context, and cuts none."""

    def __init__(
        self,
        session: ScoringSession,
        *,
        tells_greedy: bool = True,
        cleanup: contextlib.ExitStack | None = None,
    ) -> None:
        """Wrap an open session.

        With `tells_greedy`, `loglikelihood` finds out whether each continuation is the greedy one. That can
        take a generation, which most tasks do not need. Without it, a continuation is called greedy only if
        its log-probabilities prove that.

        `cleanup` holds the session's worker, if closing this model is to end it. Such a model is used outside
        an ovbench run, which would report a fallback to SDPA, so it gives a Python warning instead.
        """
        super().__init__()
        self._session = session
        self._tells_greedy = tells_greedy
        self._may_warn = cleanup is not None
        self._cleanup = cleanup or contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Return the log-likelihood of each request's continuation, and whether it is the greedy one."""
        spans = []
        for request in requests:
            try:
                spans.append(continuation_span(self._session, *request.args))
            except InputError as error:
                raise InputError(f"{_request_name(request)}: {error.cause}", error.fix) from None
        answers = []
        for span, log_probs in zip(spans, self._score(spans, requests), strict=True):
            answers.append((sum(log_probs), self._is_greedy(span, log_probs)))
        self._cache_and_warn("loglikelihood", requests, answers)
        return answers

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Return the log-likelihood of each request's whole text, scored in lm-eval's own windows."""
        context_length = self._session.case.model.context_length or _CONTEXT_IF_UNKNOWN
        # Scoring by echo (the runtime's log-probabilities of a prompt) feeds the model the last token too,
        # so a window is one shorter than the context.
        window_length = context_length - 1
        totals = []
        for request in requests:
            ids = self._session.encode_prompt(request.args[0])
            spans = []
            for window in get_rolling_token_windows(
                ids, self._session.prefix_id(), window_length, context_len=1
            ):
                context_ids, scored_ids = make_disjoint_window(window)
                spans.append(Span(ids=(*context_ids, *scored_ids), scored=len(scored_ids)))
            window_log_probs = self._score(spans, [request] * len(spans))
            totals.append(math.fsum(sum(log_probs) for log_probs in window_log_probs))
        self._cache_and_warn("loglikelihood_rolling", requests, totals)
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Return the text that the model generates for each request, up to its first stop string."""
        answers = []
        for index, request in enumerate(requests):
            self._session.show_progress(f"answering {request.task_name}", index, len(requests))
            answers.append(self._generate(request, seed=index))
        self._cache_and_warn("generate_until", requests, answers)
        return answers

    def _score(self, spans: Sequence[Span], requests: Sequence[Any]) -> list[list[float]]:
        """Return each span's log-probabilities. `requests` has each span's request, to name in errors."""
        scores = []
        for log_probs, request in zip(self._session.score(spans, "lm-eval"), requests, strict=True):
            scores.append(require_finite(log_probs, _request_name(request)))
        return scores

    def _is_greedy(self, span: Span, log_probs: Sequence[float]) -> bool:
        """Tell whether greedy decoding of the span's context would give its scored tokens."""
        # A token with more than half of the probability is surely the likeliest.
        if min(log_probs) > _MORE_LIKELY_THAN_NOT:
            return True
        if not self._tells_greedy:
            return False
        context_ids = span.ids[: -span.scored]
        output = self._session.generate(context_ids, span.scored, mode="fixed")
        if output.token_ids is None:
            return output.text == self._session.decode(span.targets)
        return output.token_ids == span.targets

    def _generate(self, request: Any, seed: int) -> str:
        context, raw_settings = request.args[:2]
        settings = normalize_gen_kwargs(raw_settings)
        _refuse_unsupported_settings(request, settings)

        ids = self._session.encode_prompt(context) or [self._session.prefix_id()]
        max_new_tokens = settings["max_gen_toks"]
        context_length = self._session.case.model.context_length
        if context_length and len(ids) + max_new_tokens > context_length:
            raise TooLongError(
                f"{_request_name(request)}: it is {len(ids):,} tokens and asks for {max_new_tokens:,} more, "
                f"but the model holds {context_length:,}.",
                "Use fewer examples, or lower the task's max_gen_toks.",
            )

        stop_strings = tuple(stop for stop in settings["until"] if stop)
        sampling_values = {key: value for key, value in settings.items() if key in Sampling.model_fields}
        sampling_values["seed"] = seed
        sampling = Sampling(**sampling_values)
        output = self._session.generate(ids, max_new_tokens, stop_strings=stop_strings, sampling=sampling)
        return _cut_at_first_stop(output.text, stop_strings)

    def _cache_and_warn(self, method: str, requests: Sequence[Any], answers: Sequence[Any]) -> None:
        """Give the answers to lm-eval's cache. Outside a run, warn once if the model fell back to SDPA."""
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial(method, request.args, answer)
        if not self._may_warn:
            return
        if reason := self._session.fallback_reason():
            self._may_warn = False
            warnings.warn(
                f"PagedAttention did not load, so {self._session.case.label} ran with SDPA: "
                f'{excerpt(reason, 300)}\nTo ask for it, pass attention="SDPA".',
                RuntimeWarning,
                stacklevel=3,
            )


def _refuse_unsupported_settings(request: Any, settings: dict[str, Any]) -> None:
    for key in sorted(settings.keys() - _SUPPORTED_SETTINGS):
        is_single_beam = key == "num_beams" and settings[key] == 1
        if not is_single_beam:
            raise InputError(f"{_request_name(request)}: generation with {key} is not supported.")


def _cut_at_first_stop(text: str, stop_strings: Sequence[str]) -> str:
    stop_positions = [text.index(stop) for stop in stop_strings if stop in text]
    return text[: min(stop_positions, default=len(text))]


def _request_name(request: Any) -> str:
    return f"task {request.task_name}, document {request.doc_id}"
